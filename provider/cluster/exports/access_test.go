package exports

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/relay"
)

func homePod(t *testing.T, uid types.UID, spec string) *v1.Pod {
	t.Helper()
	pod := &v1.Pod{Spec: parse[v1.PodSpec](t, spec)}
	pod.Namespace, pod.Name, pod.UID = "team", string(uid), uid
	return pod
}

func TestDNSConfigIsMergedWithinTheLimits(t *testing.T) {
	const path = "team.svc.home.test, svc.home.test, home.test"
	for _, test := range []struct {
		own, want string
		cut       bool
	}{
		{own: `null`, want: `{nameservers: [10.0.0.53], searches: [` + path + `], options: [{name: ndots, value: "5"}]}`},
		{
			own:  `{nameservers: [192.0.2.1], searches: [home.test, example.com], options: [{name: edns0}, {name: ndots, value: "1"}]}`,
			want: `{nameservers: [10.0.0.53, 192.0.2.1], searches: [` + path + `, example.com], options: [{name: edns0}, {name: ndots, value: "1"}]}`,
		},
		{
			own:  `{nameservers: [192.0.2.1, 192.0.2.2, 192.0.2.3]}`,
			want: `{nameservers: [10.0.0.53, 192.0.2.1, 192.0.2.2], searches: [` + path + `], options: [{name: ndots, value: "5"}]}`, cut: true,
		},
	} {
		got, cut := homeDNSConfig(homePod(t, "a", "dnsConfig: "+test.own), "10.0.0.53", "home.test")
		equal(t, parse[*v1.PodDNSConfig](t, test.want), got)
		equal(t, test.cut, cut)
	}
	for length, want := range map[int]int{2: maxSearches, 199: 3 + 10} {
		pod := homePod(t, "a", "dnsConfig: {}")
		for i := range maxSearches {
			pod.Spec.DNSConfig.Searches = append(pod.Spec.DNSConfig.Searches, fmt.Sprintf("%0*d", length, i))
		}
		got, cut := homeDNSConfig(pod, "10.0.0.53", "home.test")
		equal(t, want, len(got.Searches))
		equal(t, true, cut)
	}
}

// viewFor is that of a pass which has mirrored all the exports, with relayPort for each.
func viewFor(c *Controller, relayPort int32) *view {
	wanted, _ := c.demand()
	next := &view{demand: wanted, dnsAddress: "10.0.0.53", byName: map[types.NamespacedName]relay.Export{}, routes: map[int32]route{}}
	for home := range wanted.wishes() {
		next.byName[home] = relay.Export{Service: home, Address: "10.0.0.7", Ports: []relay.Port{{Port: 80, RelayPort: relayPort}}}
		next.table, next.routes[relayPort] = append(next.table, next.byName[home]), route{home, 80}
	}
	return next
}

func TestPodGetsWhatItsSpecAsksFor(t *testing.T) {
	for spec, want := range map[string]string{
		`{}`:                                   "None DB_SERVICE_HOST=10.0.0.7 relay",
		`{dnsPolicy: ClusterFirstWithHostNet}`: "None DB_SERVICE_HOST=10.0.0.7 relay",
		`{enableServiceLinks: false}`:          "None relay",
		`{dnsPolicy: Default}`:                 "Default DB_SERVICE_HOST=10.0.0.7 relay",
		`{dnsPolicy: Default, enableServiceLinks: false}`: "Default",
		`{dnsPolicy: ClusterFirst, hostNetwork: true}`:    "ClusterFirst " + reasonHostNetwork,
	} {
		c, events := testController(homeService("team", "db"), homeService("team", "kubernetes"), homeService("other", "open"))
		home := homePod(t, "a", spec)
		c.SetPod(home, nil, false)
		c.publish(viewFor(c, 0), nil)
		c.relays["relay"] = &relayPod{serving: true, link: &relay.Link{}, tableVersion: c.tableVersion}
		access, err := c.Prepare(home)
		check(t, err)

		remote := home.DeepCopy()
		remote.Annotations = map[string]string{}
		access.Apply(remote)
		got := []string{string(remote.Spec.DNSPolicy)}
		for _, variable := range access.Env {
			if strings.HasSuffix(variable.Name, "_HOST") {
				got = append(got, variable.Name+"="+variable.Value)
			}
		}
		if remote.Annotations[relayKey] != "" {
			got = append(got, "relay")
		}
		equal(t, want, strings.Join(append(got, events.take()...), " "))
	}
}

func TestPodWaitsUntilTheRelayServesItsExports(t *testing.T) {
	db := homeService("team", "db")
	c, _ := testController(db)
	home := homePod(t, "a", "{}")
	expect := func(want string) {
		t.Helper()
		_, err := c.Prepare(home)
		if waiting, ok := errors.AsType[*NotReady](err); ok {
			err = errors.New(waiting.cause)
		}
		equal(t, want, fmt.Sprint(err))
	}
	again := provider.ErrAgain.Error()
	c.publish(viewFor(c, 0), nil)
	c.SetPod(home, nil, false)
	r := &relayPod{serving: true, link: &relay.Link{}, tableVersion: c.tableVersion}
	c.relays["relay"] = r
	expect(again) // no pass has counted the pod

	c.publish(nil, errors.New("no rights"))
	expect("no rights")
	next := viewFor(c, 0)
	next.unmirrored = map[types.NamespacedName]error{nameOf(db): errors.New("quota")}
	c.publish(next, nil)
	expect("cannot mirror the Service team/db in the remote cluster: quota")
	c.publish(viewFor(c, 0), nil)
	expect(again) // the relay has an older table
	r.err = errors.New("refused")
	expect("the agent cannot link to it: refused")
	r.err, r.tableVersion = nil, c.tableVersion
	expect("<nil>")
	c.relays["other"] = &relayPod{serving: true}
	expect(again)
	c.relays["other"].serving = false
	expect("<nil>")
}

func TestWhichPodsAwaitTheirAddress(t *testing.T) {
	const hooked = `{lifecycle: {postStart: {}}}`
	c, _ := testController()
	for spec, want := range map[string]bool{
		`containers: [{}, {lifecycle: {preStop: {}}}]`:                       false,
		`containers: [{}, ` + hooked + `]`:                                   true,
		`initContainers: [` + hooked + `]`:                                   true,
		`initContainers: [{}, ` + hooked + `], containers: [` + hooked + `]`: false,
		`hostNetwork: true, containers: [` + hooked + `]`:                    false,
	} {
		home := homePod(t, "a", "{"+spec+"}")
		equal(t, want, c.AwaitsAddress(home))
		equal(t, false, New(Options{}).AwaitsAddress(home))
	}
}
