"""What a label is, and so how it is checked, learned, measured, blended and given out."""
