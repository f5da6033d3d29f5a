# code.sh git|rsync|tar SOURCE REF: fills the job's code folder, in an init container.
. "${0%/*}/common.sh"
login=$am_home-code
set -e
command -v "$1" >/dev/null || die "no $1 in the image: install it, or name an image that has it in code.image"
cd "$am_run-code"

use_login() {
    if [ -e "$login/ssh-privatekey" ]; then
        # ssh refuses a key that others can read, or that lacks its last newline.
        (umask 077 && { cat "$login/ssh-privatekey" && echo; } >"$am_run/git-key")
        checking="-o StrictHostKeyChecking=accept-new -o UserKnownHostsFile=$am_run/git-hosts"
        [ ! -e "$login/known_hosts" ] || checking="-o UserKnownHostsFile=$login/known_hosts"
        export GIT_SSH_COMMAND="ssh -i $am_run/git-key -o BatchMode=yes $checking"
    elif [ -e "$login/password" ] || [ -e "$login/token" ]; then
        git config --global credential.helper "!answer() {
            echo username=\$(cat $login/username 2>/dev/null || echo git)
            echo \"password=\$(cat $login/password 2>/dev/null || cat $login/token)\"
        }; answer"
    elif [ -d "$login" ]; then
        die "code.secret needs the key ssh-privatekey, password or token"
    fi
}

case $1 in
tar) tar -xzmof "$2" ;;
rsync) rsync --recursive --links --executability -- "$2" . ;;
git)
    export HOME="$am_run" GIT_TERMINAL_PROMPT=0
    # Volumes belong to root, whoever runs here.
    git config --global safe.directory '*'
    use_login
    git init --quiet
    git remote add origin "$2"
    if git fetch --quiet --depth 1 origin "$3" 2>/dev/null || git fetch --quiet origin "$3" 2>/dev/null; then
        git checkout --quiet FETCH_HEAD
    else
        # An abbreviated commit can only be found in the whole history.
        git fetch --quiet --tags origin
        commit=$(git rev-parse --quiet --verify "$3^{commit}" || git rev-parse --quiet --verify "origin/$3") ||
            die "the repository has no branch, tag or commit $3"
        git checkout --quiet "$commit"
    fi
    [ ! -e .gitmodules ] || git submodule --quiet update --init --recursive ;;
esac
