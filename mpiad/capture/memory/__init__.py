"""Which of the program's arrays, numbers and texts hold values of the tape."""
