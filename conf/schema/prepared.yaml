# The prepared data's tables, until `tables` gives each one's name and rows.
tables: {}
# Training rows, which the default batch size follows.
rows: 1000000000
