_base_ = './sdr.py'
