"""Regression, ranking and several labels, beside LightGBM and CatBoost."""
