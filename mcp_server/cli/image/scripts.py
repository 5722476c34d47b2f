"""What runs, as root, in the machine that makes an image. Input reaches these only as variables."""

from sandbox_core.guest.agent.protocol import IMAGE_SETTINGS, SETUP_DIRECTORY, TOOLS

SETUP_SCRIPT = f"{SETUP_DIRECTORY}/set-up"
LAYOUT = "/var/tmp/layout"  # noqa: S108 (in the machine)
UNPACKED = "/var/tmp/unpacked"  # noqa: S108
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

RECEIVE = f'{TOOLS}/mkdir -p "${{FILE%/*}}" && {TOOLS}/cat > "$FILE"'

INSTALL = """
set -ef
apt-get update
apt-get install --yes --no-install-recommends -- $PACKAGES
apt-get clean
find /var/lib/apt/lists -type f -delete
"""

RUN_SETUP_SCRIPT = f'"$SHELL" -e {SETUP_SCRIPT}'

# The image's own PATH comes first, so busybox supplies only the commands that it lacks.
UNPACK = f"""
set -e -o pipefail
cd {LAYOUT}
blob() {{ echo "blobs/$(jq -r "$1 | sub(\\":\\"; \\"/\\")" "$2")"; }}
config=$(blob .config.digest "$(blob '.manifests[0].digest' index.json)")
umoci raw unpack --image ".:$TAG" {UNPACKED}
rm -rf {UNPACKED}{IMAGE_SETTINGS}
jq '.config // {{}} | {{
  cwd: (if (.WorkingDir // "") == "" then null else "/" + (.WorkingDir | ltrimstr("/")) end),
  env: ([(.Env // [])[] | capture("(?s)^(?<key>[^=]+)=(?<value>.*)")] | from_entries
    | .PATH = (.PATH // "{_USUAL_PATH}") + ":{TOOLS}")
}}' "$config" > {UNPACKED}{IMAGE_SETTINGS}
"""

# A mount of its own shows $ROOT without what is mounted in it. GNU tar keeps file capabilities. It
# warns of each file of an image that has none, and exits with 1 for one that a service wrote to.
PACK = f"""
set -e
view={SETUP_DIRECTORY}/view
{TOOLS}/mkdir $view
{TOOLS}/mount -o bind "$ROOT" $view
[ "$ROOT" != / ] || {TOOLS}/sed '/^127.0.1.1/d' /etc/hosts > $view/etc/hosts
case $(tar --version 2>/dev/null) in
  *GNU*)
    tar -C $view --numeric-owner --xattrs --xattrs-include='*' -cf - . \\
      2> >({TOOLS}/grep -v 'listxattr.*not supported' >&2) || [ $? = 1 ] ;;
  *) {TOOLS}/tar -C $view --numeric-owner -cf - . ;;
esac
"""
