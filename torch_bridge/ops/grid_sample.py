"""grid_sample"""
