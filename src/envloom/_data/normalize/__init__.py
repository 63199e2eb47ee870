"""Normalises observations and rewards with running statistics over a whole batch.

``settings`` has what the user asks for, ``statistics`` what has been seen so far, and
``normalizer`` the user's handle on that. ``scaler`` applies them to each call's rows, and the
result keeps its raw values in the form that ``columns`` describes.
"""
