"""Give access to AWS, for clusters and for results and caches that are kept in a bucket.

`aws_login.py` makes the boto3 session, and `s3.py` reads and writes objects. Both import boto3 only when they need it.
"""
