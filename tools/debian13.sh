# Debian 13 root file systems, for tools/debian13 and tools/guest. Source it after tools/setup.sh.

# Print the directory of a root file system with these packages. It is built once, and never changed.
debian13_root() {
  local cache=${XDG_CACHE_HOME:-$HOME/.cache}/l3agent root mirror
  local options=(
    --mode=root --variant=apt --include="$(IFS=, && echo "$*")" --dpkgopt=force-unsafe-io
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*'
    # A usual initramfs takes minutes to unpack under emulation.
    --setup-hook='mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"'
    --setup-hook='echo MODULES=list >"$1/etc/initramfs-tools/conf.d/small"'
    --setup-hook='printf "virtio_blk\next4\ncrc32c_generic\n" >"$1/usr/share/initramfs-tools/modules.d/root"'
  )
  root=$cache/debian13-$(sha256sum <<<"${options[*]}" | cut -c1-12)
  mkdir -p "$cache"
  (
    flock 9
    [ ! -d "$root" ] || exit 0
    command -v mmdebstrap >/dev/null || fail "mmdebstrap is missing: run tools/test --install-only debian13"
    # Where apt knows no Debian mirror, as on Ubuntu, mmdebstrap has a default.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    echo "Building $root"
    rm -rf --one-file-system "$root.new"
    umask 022
    unshare --mount mmdebstrap "${options[@]}" trixie "$root.new" ${mirror:+"deb $mirror trixie main"} \
      >"$root.log" 2>&1 || fail "mmdebstrap failed: $(tail --lines=20 "$root.log")"
    mv "$root.new" "$root"
  ) 9>"$root.lock" >&2 || exit
  echo "$root"
}

# Mount a writable view of a root file system at $view, with the checkout at its own path. What is written
# to the view is lost with the mount namespace, which must be the caller's own.
view=/run/debian13/view
mount_view() {
  local top=${view%/*} directory
  mount -t tmpfs debian13 /run
  (umask 022 && mkdir -p "$top"/{lower,upper,work} "$view")
  mount --bind "$1" "$top/lower"
  mount -t overlay -o "lowerdir=$top/lower,upperdir=$top/upper,workdir=$top/work" debian13 "$view"
  # stestr hands its workers their lists in /tmp.
  for directory in /dev /proc /sys /tmp "$PWD"; do
    (umask 022 && mkdir -p "$view$directory")
    mount --rbind "$directory" "$view$directory"
  done
}

# Run a command in the view, where it can download as this machine does.
in_view() {
  cp --remove-destination /etc/hosts /etc/resolv.conf "$view/etc/"
  cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$view/run/certificates"
  chroot "$view" env --chdir="$PWD" --unset=SSL_CERT_DIR --unset=TMPDIR --unset=PIP_FIND_LINKS \
    {SSL_CERT_FILE,PIP_CERT,REQUESTS_CA_BUNDLE}=/run/certificates "$@"
}
