# Prints the text after the last ::result::, as a control line. The parts of a return value go to the file `parts`.
# The file `talkative` is made if there were more than 16 KiB.
#
# MPI forwards a rank's output in pieces and tags each, so one line of input may hold the start of
# several ranks' lines. Only its last piece ends a line.
function whole(line,    at, kind, named) {
    if (!index(line, "::")) return
    gsub(/\026/, "", line)
    if ((at = index(line, "::airflow-mpi::value ")) && kept++ < 2000) print substr(line, at, 4096) >parts
    # The first marker counts. Straight after a name it is one only if a value follows, as in results.py.
    while (match(line, /::(result|metric)::/)) {
        kind = substr(line, RSTART + 2, 6)
        named = RSTART > 1 && substr(line, RSTART - 1, 1) ~ /[A-Za-z0-9_>]/
        line = substr(line, RSTART + 7)
        if (named && line !~ /^.::[ \t]*([-0-9"'[]|[{][ \t]*["'}]|(true|false|null|NaN|Infinity)[ \t\r]*$)/) continue
        if (kind == "result") result = substr(line, 4, 65536)
        return
    }
}

{ bytes += length($0) + 1 }

sub(/::airflow-mpi::end$/, "") && !/^\[rank [0-9]+\] / {
    whole($0)
    exit
}

/^\[rank [0-9]+\] / || !waiting && !index(substr($0, index($0, "]<") + 2), "]<") {
    whole($0)
    next
}

{
    rest = $0
    tag = ""
    while (match(rest, /\[([^][ ]+,)?[0-9]+\]<(stdout|stderr|output)>:/)) {
        if (tag != "") {
            if (!(tag in begun)) waiting++
            if (length(begun[tag]) < 1048576) begun[tag] = begun[tag] substr(rest, 1, RSTART - 1)
        }
        tag = substr(rest, RSTART, RLENGTH)
        rest = substr(rest, RSTART + RLENGTH)
    }
    if (tag in begun) {
        rest = begun[tag] rest
        delete begun[tag]
        waiting--
    }
    whole(rest)
}

END {
    if (result != "") print "::airflow-mpi::result::" result
    if (bytes > 16384 && talkative != "") print bytes >talkative
}
