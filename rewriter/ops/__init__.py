"""One module an operator. Each makes sites of the rules' matches, replaces them, and reads its nodes back."""
