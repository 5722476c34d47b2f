"""What runs, as root, in the machine that makes an image. Input reaches these only as variables."""

from sandbox_core.guest.agent.protocol import IMAGE_SETTINGS, SETUP_DIRECTORY, TOOLS

SETUP_SCRIPT = f"{SETUP_DIRECTORY}/set-up"
LAYOUT = "/var/tmp/layout"  # noqa: S108 (in the machine)
UNPACKED = "/var/tmp/unpacked"  # noqa: S108
AGENT_PROGRAMS = "/usr/local/bin"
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

# An agent's package has one optional dependency for each platform, and Debian's npm cannot tell
# glibc's from musl's. So all are left out, and this names the one that fits, with its loader if it
# has one. That also leaves out what would need a compiler.
_CHOOSE_PACKAGES = """
const text = require("fs").readFileSync(0, "utf8");
if (!text.trim()) { console.error("npm knows of no such version."); process.exit(1); }
const {name, version, optionalDependencies: optional = {}} = JSON.parse(text);
const platform = `-linux-${process.arch}`;
const libc = process.report.getReport().header.glibcVersionRuntime ? "" : "-musl";
console.log(`${name}@${version}`);
for (const each of Object.keys(optional).filter((each) => each.endsWith(platform))) {
  const binary = each + libc in optional ? each + libc : each;
  for (const wanted of [binary, each.slice(0, -platform.length)]) {
    if (wanted in optional) console.log(`${wanted}@${optional[wanted]}`);
  }
}
"""

INSTALL_AGENT = f"""
set -ef
command -v npm > /dev/null || {{
  echo "This image has no npm. Add Node.js 20 or later, and npm, with 'firecell image build'." >&2
  exit 1
}}
prefix=/opt/agents/$AGENT
rm -rf "$prefix"
mkdir -p "$prefix" {AGENT_PROGRAMS}
cd "$prefix"
scratch=$(mktemp -d -p /var/tmp)
export npm_config_cache=$scratch npm_config_update_notifier=false
npm view --json -- "$PACKAGE@$VERSION" > "$scratch/package.json"
packages=$(node -e '{_CHOOSE_PACKAGES}' < "$scratch/package.json")
npm install --prefix . --omit=optional --engine-strict --no-audit --no-fund -- $packages
ln -sf "$prefix/node_modules/.bin/$AGENT" {AGENT_PROGRAMS}
HOME=$scratch "{AGENT_PROGRAMS}/$AGENT" --version
rm -rf "$scratch"
"""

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
# With records of 1 MiB, the host reads the stream in a tenth as many calls.
PACK = f"""
set -e
view={SETUP_DIRECTORY}/view
{TOOLS}/mkdir $view
{TOOLS}/mount -o bind "$ROOT" $view
[ "$ROOT" != / ] || {TOOLS}/sed '/^127.0.1.1/d' /etc/hosts > $view/etc/hosts
case $(tar --version 2>/dev/null) in
  *GNU*)
    tar -C $view -b 2048 --numeric-owner --xattrs --xattrs-include='*' -cf - . \\
      2> >({TOOLS}/grep -v 'listxattr.*not supported' >&2) || [ $? = 1 ] ;;
  *) {TOOLS}/tar -C $view --numeric-owner -cf - . ;;
esac
"""
