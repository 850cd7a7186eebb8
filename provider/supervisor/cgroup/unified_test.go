//go:build linux

package cgroup

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// These tests read and write a folder of files in the formats of cgroup v2, so that they run on any host.

type files map[string]string

func (f files) put(t *testing.T, dir string) {
	t.Helper()
	must(t, os.MkdirAll(dir, 0o755))
	for name, text := range f {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
}

func (f files) expect(t *testing.T, dir string) {
	t.Helper()
	for name, want := range f {
		if got, err := readText(filepath.Join(dir, name)); got != want {
			t.Errorf("%s/%s holds %q, want %q (%v)", dir, name, got, want, err)
		}
	}
}

func unifiedGroup(changes files) files {
	f := files{
		"cgroup.subtree_control": "", "cgroup.procs": "",
		"cpu.weight": "100\n", "cpu.max": "max 100000\n", "pids.max": "max\n",
		"memory.max": "max\n", "memory.swap.max": "max\n", "memory.current": "0\n", "memory.stat": "anon 0\ninactive_file 0\n",
	}
	maps.Copy(f, changes)
	return f
}

func unifiedTree(t *testing.T) (tree *Tree, top string) {
	t.Helper()
	root := t.TempDir()
	files{"cgroup.controllers": "cpuset cpu io memory hugetlb pids\n", "cgroup.subtree_control": "cpuset memory pids\n"}.put(t, root)
	top = filepath.Join(root, "vkubelet-n")
	for _, class := range []string{"", burstable, bestEffort} {
		unifiedGroup(nil).put(t, filepath.Join(top, class))
	}
	tree, err := open(cgroupfs{root: root, unified: true}, testOptions())
	must(t, err)
	return tree, top
}

func TestUnifiedGroups(t *testing.T) {
	tree, top := unifiedTree(t)
	dir := top + "/burstable/podp"
	unifiedGroup(files{"cgroup.controllers": "cpu io memory pids\n"}).put(t, dir)
	must(t, tree.EnsurePod(newPod("p", needs("cpu=1 memory=1Mi", "cpu=1500m memory=64Mi"))))

	files{"cgroup.subtree_control": "+cpu +io"}.expect(t, filepath.Dir(top))
	files{"cgroup.subtree_control": "+cpu +memory +pids", "cpu.weight": "118", "memory.max": "805306368"}.expect(t, top)
	files{"cpu.weight": "1"}.expect(t, top+"/besteffort")
	files{"cpu.weight": "39"}.expect(t, top+"/burstable")
	files{
		"cgroup.subtree_control": "+cpu +memory +pids +io", "cpu.weight": "39", "cpu.max": "150000", "memory.max": "67108864", "pids.max": "64",
	}.expect(t, dir)

	unifiedGroup(files{"cpu.max": "150000 100000\n", "memory.max": "67108864\n", "cgroup.procs": "7\n"}).put(t, dir+"/c")
	pod := newPod("p", needs("cpu=500m", "memory=32Mi"))
	must(t, tree.Resize(pod, &pod.Spec.Containers[0], "c"))
	for _, dir := range []string{dir, dir + "/c"} {
		files{"cpu.weight": "20", "cpu.max": "max", "memory.max": "33554432"}.expect(t, dir)
	}
}

func TestUnifiedUsage(t *testing.T) {
	tree, top := unifiedTree(t)
	pod, dir := newPod("p", needs("", "")), top+"/besteffort/podp/c"
	files{
		"cgroup.procs":   "12\n340\n",
		"cpu.stat":       "usage_usec 2500\nuser_usec 2000\nsystem_usec 500\ncore_sched.force_idle_usec 0\n",
		"memory.current": "9000\n",
		"memory.stat":    "anon 4096\nfile 3000\nanon_thp 0\ninactive_anon 11\nactive_anon 12\ninactive_file 1000\nactive_file 2000\n",
		"memory.events":  "low 0\nhigh 0\nmax 31\noom 1\noom_kill 0\noom_group_kill 0\n",
	}.put(t, dir)
	got, err := tree.Usage(pod, "c")
	want := supervisor.Usage{CPUNanoseconds: 2_500_000, MemoryBytes: 9000, WorkingSetBytes: 8000, RSSBytes: 4096, Processes: 2}
	if err != nil || got != want {
		t.Errorf("got %+v, %v, want %+v", got, err, want)
	}
	if tree.OOMKilled(pod, "c") {
		t.Error("reaching the limit counts as a kill")
	}
	files{"memory.events": "low 0\nhigh 0\nmax 31\noom 1\noom_kill 2\noom_group_kill 1\n"}.put(t, dir)
	if !tree.OOMKilled(pod, "c") {
		t.Error("the kill is not reported")
	}
}

func TestResources(t *testing.T) {
	pod := newPod("p", exactly("cpu=500m memory=1Mi"))
	quota, every, shares, memory := new(int64(50_000)), new(uint64(100_000)), new(uint64(512)), new(int64(mi))
	for host, want := range map[struct{ unified, swap bool }]*specs.LinuxResources{
		{}:           {CPU: &specs.LinuxCPU{Shares: shares, Quota: quota, Period: every}, Memory: &specs.LinuxMemory{Limit: memory}},
		{swap: true}: {CPU: &specs.LinuxCPU{Shares: shares, Quota: quota, Period: every}, Memory: &specs.LinuxMemory{Limit: memory, Swap: memory}},
		{unified: true}: {
			CPU: &specs.LinuxCPU{Quota: quota, Period: every}, Memory: &specs.LinuxMemory{Limit: memory},
			Unified: map[string]string{"cpu.weight": "20", "memory.oom.group": "1"},
		},
		{unified: true, swap: true}: {
			CPU: &specs.LinuxCPU{Quota: quota, Period: every}, Memory: &specs.LinuxMemory{Limit: memory},
			Unified: map[string]string{"cpu.weight": "20", "memory.oom.group": "1", "memory.swap.max": "0"},
		},
	} {
		fs := cgroupfs{unified: host.unified, swap: host.swap}
		if diff := cmp.Diff(want, (&Tree{fs: fs}).Resources(pod, &pod.Spec.Containers[0])); diff != "" {
			t.Errorf("%+v:\n%s", fs, diff)
		}
	}
}

func TestOpenSaysWhatToChange(t *testing.T) {
	for want, test := range map[string]struct{ controllers, reserved string }{
		"add cgroup_enable=memory":                    {"cpuset cpu io pids", ""},
		"lacks the cgroup controllers cpu, pids":      {"cpuset memory", ""},
		"reserving 2Gi of the host's 1Gi memory leav": {"cpu memory pids", "memory=2Gi"},
	} {
		root, options := t.TempDir(), testOptions()
		options.Reserved = list(test.reserved)
		files{"cgroup.controllers": test.controllers}.put(t, root)
		if _, err := open(cgroupfs{root: root, unified: true}, options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
