//go:build linux

package container

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func TestNameServersOutlastAnOfflineBootAndThenFollowTheHost(t *testing.T) {
	dir, offline := t.TempDir(), false
	link, lease := filepath.Join(dir, "resolv.conf"), filepath.Join(dir, "lease")
	r := &ociRuntime{settings: &Settings{}, diskDir: dir}
	r.host.Offline = func() bool { return offline }
	r.settings.DNS.ResolvConfPath = setting.Path(link)
	check := func(errs ...error) {
		t.Helper()
		if err := errors.Join(errs...); err != nil {
			t.Fatal(err)
		}
	}
	path := func(uid types.UID) string { return r.podDirs(uid).etc("resolv.conf") }
	pod := func(uid types.UID) *v1.Pod {
		check(os.MkdirAll(filepath.Dir(path(uid)), 0o700))
		return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{DNSPolicy: v1.DNSDefault}}
	}
	start := func(uid types.UID) error { return r.startResolver(pod(uid), supervisor.NoCluster{}) }
	wantAfterRefresh := func(uid types.UID, want string) {
		t.Helper()
		complete, err := r.RefreshSandbox(pod(uid), supervisor.NoCluster{})
		check(err)
		if got, err := os.ReadFile(path(uid)); err != nil || string(got) != want || complete != exists(lease) {
			t.Errorf("pod %s has %q, %v, and complete is %t; want %q", uid, got, err, complete, want)
		}
	}
	const old, own, current = "nameserver 192.0.2.1\n", "nameserver 192.0.2.2\n", "nameserver 192.0.2.3\n"
	check(os.Symlink(lease, link), os.WriteFile(lease, []byte(old), 0o600), start("back"), start("editor"), start("online"))

	check(os.Remove(lease))
	if !awaitsUplink(link) || awaitsUplink(lease) {
		t.Error("only the dangling link should pass the check of the settings")
	}
	if start("new") == nil {
		t.Error("a missing file is no error for a node that is online")
	}
	offline = true
	check(start("back"), start("editor"), start("new"), os.WriteFile(path("editor"), []byte(own), 0o600))
	wantAfterRefresh("back", old)
	wantAfterRefresh("new", "")

	check(os.WriteFile(lease, []byte(current), 0o600))
	wantAfterRefresh("back", current)
	wantAfterRefresh("new", current)
	wantAfterRefresh("editor", own)
	wantAfterRefresh("online", old)
}

type clusterDNSInputs struct {
	supervisor.NoCluster
	servers []string
}

func (in clusterDNSInputs) ClusterDNS() []string { return in.servers }

func TestAStaticPodTakesTheHostsNameServersAndThenTheClusters(t *testing.T) {
	dir, observer := t.TempDir(), &eventCounter{}
	lease := filepath.Join(dir, "lease")
	r := &ociRuntime{settings: &Settings{}, diskDir: dir, host: provider.Host{Observer: observer}}
	r.settings.DNS.ResolvConfPath = setting.Path(lease)
	pod := &v1.Pod{Spec: v1.PodSpec{DNSPolicy: v1.DNSClusterFirst}}
	pod.UID = types.UID(strings.Repeat("a", podspec.StaticUIDLength))
	pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
	path := r.podDirs(pod.UID).etc("resolv.conf")
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), r.startResolver(pod, clusterDNSInputs{})); err != nil {
		t.Fatal(err)
	}
	const ofHost = "nameserver 192.0.2.1\n"
	for i, step := range []struct {
		host    string
		cluster []string
		want    string
		// A file that stays the same costs no event.
		events int32
	}{
		{events: 1},
		{host: ofHost, want: ofHost, events: 2},
		{host: ofHost, want: ofHost, events: 2},
		{want: ofHost, events: 2},
		{host: ofHost, cluster: []string{"10.96.0.10"}, want: "nameserver 10.96.0.10\noptions ndots:5\n", events: 2},
	} {
		if err := os.WriteFile(lease, []byte(step.host), 0o600); err != nil {
			t.Fatal(err)
		}
		complete, err := r.RefreshSandbox(pod, clusterDNSInputs{servers: step.cluster})
		got, _ := os.ReadFile(path)
		if err != nil || string(got) != step.want || complete != (step.cluster != nil) || observer.count.Load() != step.events {
			t.Errorf("step %d: the pod has %q after %d events, and RefreshSandbox returned %t, %v", i, got, observer.count.Load(), complete, err)
		}
	}
}
