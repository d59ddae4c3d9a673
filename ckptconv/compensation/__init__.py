"""`convert --text`: choosing codes so that each linear's output on sample text stays near the source's."""
