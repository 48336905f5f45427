# The model of step 0, which scores 0 on every later class.
method = dict(start='unchanged')
