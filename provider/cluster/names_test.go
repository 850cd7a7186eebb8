package cluster

import (
	"math/rand/v2"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// randomName is a DNS subdomain from a small alphabet, so that many share their beginning.
func randomName(random *rand.Rand) string {
	parts := []string{"a", "a-a", "a.a", "0", strings.Repeat("a", 40)}
	var name strings.Builder
	for range 1 + random.IntN(6) {
		name.WriteString(parts[random.IntN(len(parts))])
	}
	return name.String()
}

func TestNamesAreValidAndDistinct(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	meanings := map[string]string{}
	check := func(name string, identity ...string) {
		t.Helper()
		meaning := strings.Join(identity, " ")
		if faults := validation.IsDNS1123Label(name); len(faults) > 0 {
			t.Fatalf("%q, for %s: %v", name, meaning, faults)
		}
		if other, taken := meanings[name]; taken && other != meaning {
			t.Fatalf("%q stands for both %s and %s", name, meaning, other)
		}
		meanings[name] = meaning
	}
	for range 3000 {
		o, name, uid := remoteapi.Owner{Cluster: []string{"one", "two"}[random.IntN(2)], Node: randomName(random)}, randomName(random), randomName(random)
		pod := &v1.Pod{}
		pod.Name, pod.UID = name, types.UID(uid)
		check(o.Namespace(name), "namespace", o.Cluster, o.Node, name)
		check(remotePodName(name, pod.UID), "pod", uid)
		check(filesSecretName(pod), "files", uid)
		check(mirrorName(name), "mirror", name)
		check(fileKey(name, "..x/"+uid), "file", name, uid)
		if faults := validation.IsValidLabelValue(o.Labels()[remoteapi.NodeKey]); len(faults) > 0 {
			t.Fatalf("the mark of node %s: %v", o.Node, faults)
		}
		if setHostname(&pod.Spec, pod); len(validation.IsDNS1123Label(pod.Spec.Hostname)) > 0 {
			t.Fatalf("pod %s has the hostname %q", name, pod.Spec.Hostname)
		}
	}
}

// A new release must find what the last one made.
func TestNamesNeverChange(t *testing.T) {
	equal(t, []string{"vk-burst-team-k5foqkurpvempak2", "web-vkyeupgj4m2ibrh4", "kube-root-ca-crt-mgeysmwpq4jrl53m", "web-files-a3c2fo5xwjprw5xc"},
		[]string{testOwner().Namespace("team"), remotePodName("web", "uid-1"), mirrorName("kube-root-ca.crt"), filesSecretName(homePod(t, "{}"))})
}

func TestOnlyOurOwnPodsAreRecognised(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*v1.Pod)
		ours   bool
	}{
		"as made":           {func(*v1.Pod) {}, true},
		"another cluster's": {func(p *v1.Pod) { p.Labels[remoteapi.ClusterKey] = "other" }, false},
		"another node's":    {func(p *v1.Pod) { p.Labels[remoteapi.NodeKey] = "other" }, false},
		"unmarked":          {func(p *v1.Pod) { p.Labels = nil }, false},
		"a copy":            {func(p *v1.Pod) { p.Name += "-debug" }, false},
		"a copy elsewhere":  {func(p *v1.Pod) { p.Namespace = "default" }, false},
	} {
		remote := translated(t, homePod(t, "{}"))
		c.change(remote)
		if uid, ours := homeUID(testOwner(), remote); ours != c.ours || ours && uid != "uid-1" {
			t.Errorf("%s: got %q, %t", name, uid, ours)
		}
	}
}
