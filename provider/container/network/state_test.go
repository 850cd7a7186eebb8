//go:build linux

package network

import (
	"os"
	"strings"
	"testing"
)

func TestADamagedRecordIsSetAsideAndThePodStillGoes(t *testing.T) {
	const state, result = "attachments/uid-web.json", "results/" + bridgeNetwork + "-uid-web-eth0"
	r := newRig(t)
	n := r.openBridge(t, "10.1.0.0/24")
	for _, damage := range []map[string]string{
		{state: ""},
		{state: "{}"},
		{result: "null"},
		{state: `{"uid":"uid-web"}`, result: "\x00"},
	} {
		netns, _ := attach(t, n, published())
		for file, content := range damage {
			writeFile(t, r.dir+"/state/"+file, content)
		}
		n = r.open(t)
		must(t, n.repair(t.Context()))
		if content, damaged := damage[state]; damaged {
			aside := r.dir + "/state/damaged/uid-web.json"
			wantError(t, n.Detach(t.Context(), "uid-web", netns), "was damaged", aside, "torn down")
			if kept, err := os.ReadFile(aside); err != nil || string(kept) != content {
				t.Errorf("set aside %q, %v", kept, err)
			}
		}
		must(t, n.Detach(t.Context(), "uid-web", netns))
		r.wantNothingLeft(t)
		if rules := firewall(t); strings.Contains(rules, "8080") {
			t.Errorf("%q left the host port:\n%s", damage, rules)
		}
	}
}

func TestDamagedSharedFilesStopNoPod(t *testing.T) {
	r := newRig(t)
	r.options.Routes = true
	// The IPv6 range has room for two pods.
	_, first := attach(t, r.openBridge(t, "fd00:1::/126"), withPorts("first"))
	pool := r.dir + "/state/ipam/" + bridgeNetwork + "/"
	writeFile(t, pool+first[0], "")
	writeFile(t, pool+"fd00:1::3", "\x00\x00")
	writeFile(t, pool+"last_reserved_ip.0", "\x00\x00")
	writeFile(t, r.dir+"/state/peers.json", `[""]`)
	writeFile(t, r.dir+"/state/attachments/not a UID.json", "")
	defer os.Remove(r.dir + "/state/attachments/not a UID.json")

	if _, second := attach(t, r.open(t), withPorts("second")); second[0] == first[0] {
		t.Errorf("two pods have %s", first)
	}
}
