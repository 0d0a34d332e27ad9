"""What every kernel needs: the card's facts, compiling, launching and memory."""
