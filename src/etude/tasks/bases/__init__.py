"""What several named tasks share: the answer format, options, maths golds, code and generated problems."""
