package exports

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

func equal[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func parse[T any](t *testing.T, text string) (value T) {
	t.Helper()
	check(t, yaml.UnmarshalStrict([]byte(text), &value))
	return value
}

func testOwner() remoteapi.Owner { return remoteapi.Owner{Cluster: "home", Node: "burst"} }

func homeService(namespace, name string, ports ...int32) *v1.Service {
	service := &v1.Service{}
	service.Namespace, service.Name = namespace, name
	for _, port := range ports {
		service.Spec.Ports = append(service.Spec.Ports, v1.ServicePort{Port: port})
	}
	return service
}

// remoteServices stands for the relay's namespace. Each call recovers the ports, as a new agent would.
type remoteServices map[string]*v1.Service

// mirror returns the relay ports that the Service gets.
func (r remoteServices) mirror(t *testing.T, home *v1.Service) (ports []int32) {
	t.Helper()
	name, free := mirrorName(nameOf(home)), recoverPorts(r)
	mirror, err := activeMirror(testOwner(), wish{service: home}, r[name], free)
	check(t, err)
	r[name], r[relayName] = mirror, dnsService(testOwner(), r[relayName], free.next)
	for _, port := range exportOf(home, mirror, recoverPorts(r)).Ports {
		ports = append(ports, port.RelayPort)
	}
	return ports
}

func TestRelayPortsAreKeptAndNotReusedSoon(t *testing.T) {
	remote := remoteServices{}
	equal(t, []int32{10000, 10001}, remote.mirror(t, homeService("team", "db", 80, 81)))
	equal(t, []int32{10002, 10000}, remote.mirror(t, homeService("team", "db", 82, 80)))
	equal(t, []int32{10003}, remote.mirror(t, homeService("team", "gone", 80)))
	delete(remote, mirrorName(types.NamespacedName{Namespace: "team", Name: "gone"}))
	equal(t, []int32{10004}, remote.mirror(t, homeService("other", "db", 80)))

	delete(remote, relayName)
	equal(t, []int32{10005}, remote.mirror(t, homeService("team", "after-a-loss", 80)))
	remote[relayName] = dnsService(testOwner(), nil, relay.LastPort)
	equal(t, []int32{relay.LastPort, 10001, 10003}, remote.mirror(t, homeService("team", "around", 1, 2, 3)))
}

func TestRelayPortOfTwoMirrorsLeadsToNeither(t *testing.T) {
	remote, a, b := remoteServices{}, homeService("team", "a", 80), homeService("team", "b", 80)
	remote.mirror(t, a)
	remote.mirror(t, b)
	remote[mirrorName(nameOf(b))].Spec.Ports[0].TargetPort.IntVal = 10000
	equal(t, nil, exportOf(a, remote[mirrorName(nameOf(a))], recoverPorts(remote)).Ports)
	equal(t, []int32{10002}, remote.mirror(t, b))
}

func TestPortsAreLimited(t *testing.T) {
	large := homeService("team", "large")
	for port := range int32(maxPorts + 1) {
		large.Spec.Ports = append(large.Spec.Ports, v1.ServicePort{Port: port + 1})
	}
	_, err := activeMirror(testOwner(), wish{service: large}, nil, recoverPorts(nil))
	equal(t, "the relay has 4096 ports of Services already, which is its limit", fmt.Sprint(err))
}

func TestMirrorIsKeptForThePodsThatMayHaveItsAddress(t *testing.T) {
	type pods = map[types.UID]string
	for name, test := range map[string]struct {
		shared        bool
		before, later pods
		kept          bool
	}{
		"no pod":                       {},
		"a pod of its namespace":       {before: pods{"a": "team"}, later: pods{"a": "team"}, kept: true},
		"one of two has ended":         {before: pods{"a": "team", "b": "team"}, later: pods{"b": "team"}, kept: true},
		"only a later pod":             {before: pods{"a": "team"}, later: pods{"b": "team"}},
		"a pod that it was closed to":  {before: pods{"a": "other"}, later: pods{"a": "other"}},
		"a pod that it was offered to": {shared: true, before: pods{"a": "other"}, later: pods{"a": "other"}, kept: true},
	} {
		t.Run(name, func(t *testing.T) {
			db := homeService("team", "db", 80)
			mirror, err := activeMirror(testOwner(), wish{db, test.shared}, nil, recoverPorts(nil))
			check(t, err)
			if mirror = retiredMirror(mirror, test.before); mirror != nil {
				mirror = retiredMirror(mirror, test.later)
			}
			equal(t, test.kept, mirror != nil)
			again, err := activeMirror(testOwner(), wish{service: db}, mirror, recoverPorts(nil))
			check(t, err)
			equal(t, "", again.Annotations[holdersKey])
		})
	}
}

func TestServiceIsSharedIfAnotherNamespaceMayReachIt(t *testing.T) {
	own, open := homeService("team", "own"), homeService("team", "open")
	wishes := demand{exports: map[string][]*v1.Service{"team": {open, own}, "other": {open}}}.wishes()
	equal(t, []bool{false, true}, []bool{wishes[nameOf(own)].shared, wishes[nameOf(open)].shared})
}
