_base_ = './sid.py'
