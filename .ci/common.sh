# Sourced by every step, from the repository's root.
set -euo pipefail

unset NATS_URL NATS_SERVER
export DEBIAN_FRONTEND=noninteractive UV_PYTHON_DOWNLOADS=never

tools=$PWD/.venv-ci # kept between steps
scratch=$(mktemp -d) # removed when the step ends
mkdir -p "$tools"

clean_ups=()
at_exit() { clean_ups=("$1" "${clean_ups[@]}"); }
trap 'for clean_up in "${clean_ups[@]}"; do eval "$clean_up" || true; done' EXIT
trap 'exit 130' HUP INT TERM
at_exit 'rm -rf "$scratch"'

apt_install() {
    local package
    for package; do
        if [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
            apt-get -qq update
            apt-get -qq install -y --no-install-recommends "$@" >/dev/null
            return
        fi
    done
}

# conda_install FOLDER PACKAGE... makes an environment in $tools/FOLDER.
conda_install() {
    local folder=$tools/$1
    shift
    [ -f "$folder/.installed" ] && return
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels -c conda-forge "$@"
    touch "$folder/.installed"
}

# Debian stable's nats-server is too old. Unstable's is unpacked, under apt settings of its own,
# so that nothing else from unstable reaches the machine.
use_debian_server() {
    export NATS_SERVER=$tools/nats-server
    if [ ! -x "$NATS_SERVER" ]; then
        local apt=$scratch/apt mirror options
        apt-get -qq update
        apt-get -qq install -y debian-archive-keyring >/dev/null
        # shellcheck disable=SC2016 # apt expands it
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
        mkdir -p "$apt/lists/partial" "$apt/cache"
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
            "${mirror:?apt has no Debian mirror} unstable main" >"$apt/sources.list"
        options=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=-
            -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt/cache"
            -o Acquire::Languages=none -o APT::Sandbox::User=root)
        apt-get "${options[@]}" update
        (cd "$apt" && apt-get "${options[@]}" download nats-server)
        dpkg-deb -x "$apt"/nats-server_*.deb "$apt/unpacked"
        cp "$apt"/unpacked/usr/*bin/nats-server "$NATS_SERVER"
    fi
    "$NATS_SERVER" --version
}

use_postgres() {
    apt_install postgresql
    local port
    postgres_bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -1)
    postgres_data=$(mktemp -d)
    at_exit 'rm -rf "$postgres_data"'
    chown postgres "$postgres_data"
    port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    as_postgres initdb --auth trust --encoding UTF8 --locale C --no-sync >/dev/null
    at_exit 'as_postgres pg_ctl --silent --mode immediate stop'
    as_postgres pg_ctl --silent --wait --log "$postgres_data/log" \
        --options "-h 127.0.0.1 -p $port -k $postgres_data" start
    export NATSOC_POSTGRES_URL=postgresql+asyncpg://postgres@127.0.0.1:$port/postgres
    export NATSOC_REQUIRE_POSTGRES=1
    as_postgres postgres --version
}

as_postgres() {
    (cd / && runuser -u postgres -- env "PGDATA=$postgres_data" "$postgres_bin/$1" "${@:2}")
}
