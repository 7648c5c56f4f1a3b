"""Is a machine or a cluster fit to measure on?"""
