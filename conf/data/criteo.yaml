# Criteo Labs' click logs. Kaggle's test file has no labels, so it serves `predict` only.
defaults:
  - synthetic
  - _self_

root: ???
layouts:
  # Kaggle
  - train: [train.txt]
  - train: [train.txt.gz]
  # Terabyte: all 24 days, of which the last two are held out; or some days, split at random.
  - {train: ["day_?", "day_1?", "day_2[01]"], valid: [day_22], test: [day_23]}
  - {train: ["day_?.gz", "day_1?.gz", "day_2[01].gz"], valid: [day_22.gz], test: [day_23.gz]}
  - train: ["day_*"]
delimiter: "\t"
columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
          C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
          C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
label: label
numeric: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
