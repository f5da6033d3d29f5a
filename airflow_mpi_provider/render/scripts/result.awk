# Prints the text after the last ::result::, as a control line.
#
# MPI forwards a rank's output in pieces and tags each, so one line of input may hold the start of
# several ranks' lines. Only its last piece ends a line.
function whole(line,    at) {
    if (at = index(line, "::result::"))
        result = substr(line, at + 10, 65536)
}

$0 == "::airflow-mpi::end" { exit }

!waiting && !index(substr($0, index($0, "]<") + 2), "]<") {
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

END { if (result != "") print "\n::airflow-mpi::result::" result }
