# Frappe (Baltrunas et al. 2015), in the AFN paper's split.
defaults:
  - synthetic
  - _self_

root: ???
layouts:
  - {train: [train.csv], valid: [valid.csv], test: [test.csv]}
  - {train: [train.libsvm], valid: [valid.libsvm], test: [test.libsvm]}
  - {train: [frappe.train.libfm], valid: [frappe.validation.libfm], test: [frappe.test.libfm]}
columns: [label, user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]
label: label
paper_neurons: 600
