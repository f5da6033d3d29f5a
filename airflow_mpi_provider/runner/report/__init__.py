"""Why a job did not succeed, in words.

`culprit` takes the judge's verdict, `known_errors` holds the causes that we recognise, `report` words the
failure, and `bounds` keeps that small.
"""
