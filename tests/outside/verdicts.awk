# Reduces one rank's verbose unittest log to a line for each test, and one for the whole run.
# A warning may come between a test's name and its verdict, so the two are matched apart.

/^[A-Za-z_0-9]+ \(test_[^ ]+\)/ { test = $1 " " $2 }

match($0, /(^|\.\.\. )(ok|FAIL|ERROR|skipped .*|expected failure|unexpected success)$/) {
    verdict = substr($0, RSTART)
    sub(/^\.\.\. /, "", verdict)
    # A test with two reasons to be skipped names the first, which may be one that only ob1 has.
    sub(/^skipped .*/, "skipped", verdict)
    print "rank " rank ": " test " " verdict
}

/^Ran [0-9]+ tests? in / { count = $2 }

/^(OK|FAILED)( \(.*\))?$/ { print "rank " rank " in all: " count " tests, " $0 }
