"""The types and limits of every setting. Their defaults are in conf/."""
