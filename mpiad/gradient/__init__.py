"""One call of a public function: from the user's arguments, through a front end and the
transformer, to numbers.
"""
