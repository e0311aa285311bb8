# The parts of tools/test. docs/design/contributing.md says what each is for.

gate=(pep8 docs py3 functional alone debian13 plugin deployer lab)
release=(
  seeds slow debian13-rest debian13-alone hosts fullstack keystone segments fabric outages guide upgrade upgrade-first
  benchmark races neutron24 neutron26 neutron28 tempest-api tempest-scenario tempest-legacy guest
)

# Patterns of test ids. tests/tiers.py has the marks.
marked='\['
differs_in_debian13='test_(config|daemon_trial|ha_start|metadata|nftables|ops_trace|requirements|sudoers)\.'
differs_in_debian13+='|test_firewall\.Legacy|test_vpn\.HaTest|LegacyFailoverTest\.test_(both|streams)'
plugin_without_lab='test_plugin_(?!lab)'
in_each_release=$(grep -v '^#' tests/fullstack/releases.txt | grep . | paste -sd'|')

# Set what makes up a part: its tox environment, its number of workers, the tests that it takes (those that
# match `only` and not `except`), the variables that they get, and a command that installs what they need.
describe() {
  environment=$1 workers=1 only=. except='^$' variables=() prepare=true
  case $1 in
  py3) workers=2 ;;
  seeds) environment=py3 workers=2 only=SeedsTest variables=(SIMULATION_SEEDS="${SIMULATION_SEEDS:-2000}") ;;

  # They mostly wait, so more workers than cores pay off.
  functional) workers=4 except=$marked ;;
  alone) environment=functional only='\[alone' ;;
  slow) environment=functional only='\[release' ;;

  debian13) workers=4 only=$differs_in_debian13 except=$marked ;;&
  debian13-rest) workers=4 except="$differs_in_debian13|$marked" ;;&
  debian13-alone) only=$marked ;;&
  debian13*) environment=debian13 prepare="tools/debian13 true" ;;

  deployer) environment=hosts only=KollaTest ;;
  hosts) except=KollaTest prepare="tools/install-neutron 26 28" ;;

  plugin) environment=fullstack only=$plugin_without_lab ;;
  lab) environment=fullstack only=test_lifecycle ;;
  keystone) environment=fullstack only='\.test_keystone' ;;
  segments) environment=fullstack only='\.test_segments' ;;
  fabric) environment=fullstack only='\.test_fabric' ;;
  outages) environment=fullstack only='\.test_outages' ;;
  guide) environment=fullstack only='\.test_guide' ;;
  upgrade) from=a087d83 ;;&
  upgrade-first) from=d57a81a except=VpnUpgradeTest ;;&
  upgrade*)
    environment=fullstack only='\.test_upgrade'
    variables=(L3AGENT_RELEASE="$from") prepare="tools/install-released $from"
    ;;
  benchmark) environment=fullstack only='\.test_benchmark' prepare=tools/install-ovn ;;
  fullstack) except="$plugin_without_lab|\.test_(lifecycle|keystone|segments|fabric|outages|guide|upgrade|benchmark)" ;;
  races)
    environment=fullstack only='test_routing.*(test_each_|test_migrations)|test_each_kind_turns'
    variables=(L3AGENT_REPEATS="50 20")
    ;;
  neutron*)
    environment=fullstack only=$in_each_release
    variables=(LAB_NEUTRON="${1#neutron}") prepare="tools/install-neutron ${1#neutron}"
    ;;

  tempest-*) environment=tempest workers=3 variables=(TEMPEST_SUITE="${1#tempest-}") ;;
  esac
}
