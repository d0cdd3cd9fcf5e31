# @package algo
# Users' own files under algo/ may list this among their defaults. The values are in schema/algo.py.
{}
