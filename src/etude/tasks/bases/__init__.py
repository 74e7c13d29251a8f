"""What several named tasks share: the answer format, options, maths golds and generated problems."""
