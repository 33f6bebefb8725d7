# What `retrain` and `backtest` share.
defaults:
  - fit
  - _self_

date: null
window: 14
from_scratch: false

checks:
  enabled: true
  min_rows: 0.33
  click_odds: 2.0
  null_rise: 0.2
  min_lift: 0.4

gate:
  enabled: true
  auc: 0.001
  logloss: 0.002
  rmse: 0.002
  ndcg: 0.001
  calibration: 0.02
  standard_errors: 3.0
