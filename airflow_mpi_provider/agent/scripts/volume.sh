# volume.sh SOURCE FOLDER [PREVIOUS]: makes a folder for checkpoints, in an init container. The kubelet would give it to root.
. "${0%/*}/common.sh"
cd "$am_run-volume" 2>/dev/null || die "user $(id -u) may not enter the volume of checkpoints ($1)"
[ -z "${3-}" ] || [ -d "./$3" ] || die "this node lacks $3, the folder for /previous, on the volume of checkpoints ($1)"
is_refused=
set -f
IFS=/
for name in $2; do
    # Tasks that run as different users share the upper folders, so each gets the mode of its parent.
    if mkdir "./$name" 2>"$am_run/why"; then chmod "$(stat -c %a .)" "./$name" 2>/dev/null; fi
    cd "./$name" 2>/dev/null || { is_refused=1 && break; }
done
[ -z "$is_refused" ] && [ -w . ] && exit 0
die "user $(id -u) cannot write to $2 on the volume of checkpoints ($1). $(grep -v 'File exists' "$am_run/why")"
