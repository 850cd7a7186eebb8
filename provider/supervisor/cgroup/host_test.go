//go:build linux

package cgroup

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func runOf(pod *v1.Pod, index int) supervisor.Container {
	return supervisor.Container{Pod: pod, Spec: &pod.Spec.Containers[index], ContainerID: pod.Spec.Containers[index].Name}
}

// sleepIn starts a process of the run, as a launcher does.
func sleepIn(t *testing.T, tree *HostTree, c supervisor.Container) *exec.Cmd {
	t.Helper()
	dirs, err := tree.AddContainer(c)
	must(t, err)
	cmd := exec.Command("sleep", "1000")
	must(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	for _, dir := range dirs {
		must(t, writeText(dir+"/cgroup.procs", strconv.Itoa(cmd.Process.Pid)))
	}
	return cmd
}

func TestHostTreesOfOneNameKeepApartAndGoWithTheirPods(t *testing.T) {
	isolate.Need(t)
	open := func() *HostTree {
		tree, err := OpenHost("n", t.TempDir(), 64)
		must(t, err)
		return tree
	}
	ours, theirs := open(), open()
	h := &host{Tree: ours.tree, t: t}
	h.expectGone("vkubelet-n*")

	pod := newPod("p", exactly("cpu=250m memory=64Mi"), needs("cpu=1", "cpu=2 memory=32Mi"))
	pod.Spec.ShareProcessNamespace = new(true)
	first, other := sleepIn(t, ours, runOf(pod, 0)), runOf(newPod("q", needs("", "")), 0)
	sleepIn(t, ours, runOf(pod, 1))
	sleepIn(t, theirs, other)
	group := ours.tree.podGroup(pod)
	h.expect(group, limits{1280, 225_000, 96 * mi, 64})
	h.expect(group+"/a", limits{256, 25_000, 64 * mi, unlimited})
	h.expect(group+"/b", limits{1024, 200_000, 32 * mi, unlimited})

	must(t, ours.RemoveContainer(runOf(pod, 0)))
	if err := first.Wait(); err == nil || ours.Holds(runOf(pod, 0)) || !ours.Holds(runOf(pod, 1)) {
		t.Errorf("the removed run ended with %v, and must be the only one to lose its group", err)
	}
	must(t, ours.RemovePod("p"))
	h.expectGone(ours.tree.top)
	must(t, ours.Reset())
	if used, err := theirs.Usage(other); used.Processes != 1 {
		t.Errorf("the other agent's pod has %d processes: %v", used.Processes, err)
	}
	must(t, theirs.Reset())
	h.expectGone("vkubelet-n*")
}

func TestHostTreeIsFoundFromAnotherCgroup(t *testing.T) {
	isolate.Need(t)
	fs, state := cgroupfs{root: mountPoint, unified: isUnified(mountPoint)}, t.TempDir()
	must(t, fs.create("/first"))
	must(t, fs.createLeaf("/first/agent"))
	t.Cleanup(func() { must(t, fs.remove("/first")) })
	inFirst := func(dir string) bool { return strings.Contains(dir, "/first") }
	tree, err := openHost(placeChooser{fs, "1:cpu,cpuacct,memory,pids:/first/agent\n0::/first/agent", inFirst}, "n", state, 0)
	must(t, err)
	run := runOf(newPod("p", needs("", "")), 0)
	sleepIn(t, tree, run)

	next, err := OpenHost("n", state, 0)
	must(t, err)
	if !inFirst(next.Dir()) || !next.Holds(run) {
		t.Errorf("while it has a pod, the tree moved from %s to %s", tree.Dir(), next.Dir())
	}
	must(t, next.RemovePod("p"))
	next, err = OpenHost("n", state, 0)
	must(t, err)
	if inFirst(next.Dir()) {
		t.Errorf("with no pod, the tree stays in %s", next.Dir())
	}
}

func TestPlace(t *testing.T) {
	const (
		manager = "/user.slice/user-7.slice/user@7.service"
		service = "/system.slice/vkubelet.service"
	)
	onV1 := func(group string, more ...base) []base {
		return append([]base{{"cpu", group}, {"cpuacct", group}, {"memory", group}, {"pids", group}}, more...)
	}
	for name, c := range map[string]struct {
		v1 bool
		// The agent is in the group own, and may write to delegated and all below it.
		own, delegated, controllers string
		want                        place
		tooLow                      string
	}{
		"root":                 {own: service, delegated: "/", want: place{Bases: []base{{"", "/"}}}},
		"a login session":      {own: "/user.slice/user-7.slice/session-1.scope", delegated: manager, tooLow: "cannot write to the cgroup"},
		"a user's unit":        {own: manager + "/app.slice/a.service", delegated: manager, want: place{Bases: []base{{"", manager}}}},
		"the same, no cpu":     {own: manager + "/a.service", delegated: manager, controllers: "memory pids", want: place{[]base{{"", manager}}, true}},
		"a delegated slice":    {own: "/a.slice/a.service", delegated: "/a.slice", want: place{Bases: []base{{"", "/a.slice"}}}},
		"a service's subgroup": {own: service + "/agent", delegated: service, want: place{Bases: []base{{"", service}}}},
		"a service's own":      {own: service, delegated: service, tooLow: "could not restart vkubelet.service"},
		"a scope, no memory":   {own: "/a.scope", delegated: "/a.scope", controllers: "cpu pids", tooLow: "a.scope lacks the cgroup controllers memory"},
		"v1, root in a unit":   {v1: true, own: service, delegated: "/", want: place{Bases: onV1("/", base{"systemd", "/"}, base{"unified", "/"})}},
		"v1, root in a job":    {v1: true, own: "/jobs/7", delegated: "/", want: place{Bases: onV1("/jobs/7")}},
		"v1, delegated":        {v1: true, own: service, delegated: service, want: place{Bases: onV1(service)}},
		"v1, not delegated":    {v1: true, own: service, delegated: manager, tooLow: "cannot write to the cgroup"},
	} {
		fs := cgroupfs{root: t.TempDir(), unified: !c.v1}
		hierarchies := []string{"cpu", "cpuacct", "memory", "pids", "systemd", "unified"}
		if c.controllers == "" {
			c.controllers = "cpu memory pids"
		}
		for _, hierarchy := range hierarchies {
			files{"cgroup.type": "domain"}.put(t, fs.dir(hierarchy, c.own))
			files{"cgroup.controllers": c.controllers}.put(t, fs.dir(hierarchy, c.delegated))
		}
		got, err := placeChooser{
			fs:    fs,
			agent: membership(strings.ReplaceAll("4:pids:*\n3:memory:*\n2:cpu,cpuacct:*\n1:name=systemd:*\n0::*", "*", c.own)),
			writable: func(dir string) bool {
				return slices.ContainsFunc(hierarchies, func(h string) bool { return strings.HasPrefix(dir, fs.dir(h, c.delegated)) })
			},
		}.choose()
		if diff := cmp.Diff(c.want, got); diff != "" || (err == nil) != (c.tooLow == "") || err != nil && !strings.Contains(err.Error(), c.tooLow) {
			t.Errorf("%s: %v, want %q\n%s", name, err, c.tooLow, diff)
		}
	}
}

func TestUnifiedContainerWithoutTheCPUController(t *testing.T) {
	fs := cgroupfs{root: t.TempDir(), unified: true, swap: true, place: place{Bases: []base{{"", "/user"}}, NoCPU: true}}
	dir := filepath.Join(fs.root, "user", "c")
	unifiedGroup(files{"memory.oom.group": "0"}).put(t, dir)
	must(t, os.Remove(dir+"/cpu.max"))
	must(t, os.Remove(dir+"/cpu.weight"))
	pod := newPod("p", exactly("cpu=500m memory=1Mi"))
	must(t, fs.createContainer("/c", containerLimits(pod, &pod.Spec.Containers[0])))
	files{"memory.max": "1048576", "memory.swap.max": "0", "memory.oom.group": "1"}.expect(t, dir)
}

// This needs no controller, so the v2 hierarchy of a hybrid host will do.
func TestVacatedGroupStillAdmitsItsProcesses(t *testing.T) {
	isolate.Need(t)
	fs := cgroupfs{root: mountPoint, unified: true}
	if !isUnified(mountPoint) {
		if !isolate.Hybrid(t) {
			t.Skip("SKIPPED: the host has no cgroup v2")
		}
		fs.root += "/unified"
	}
	must(t, fs.createLeaf("/scope"))
	t.Cleanup(func() { must(t, fs.remove("/scope")) })
	inside := exec.Command("sleep", "1000")
	must(t, inside.Start())
	t.Cleanup(func() { _, _ = inside.Process.Kill(), inside.Wait() })
	must(t, writeText(fs.file("/scope", "cgroup.procs"), strconv.Itoa(inside.Process.Pid)))

	must(t, moveProcessesToLeaf(fs.dir("", "/scope")))
	files{"cgroup.procs": ""}.expect(t, fs.dir("", "/scope"))
	tree := HostTree{tree: &Tree{fs: fs}}
	tree.tree.fs.place.Bases = []base{{Group: "/scope"}}
	must(t, tree.Admits(inside.Process.Pid))
	if err := tree.Admits(os.Getpid()); err == nil || !strings.Contains(err.Error(), "outside the delegated /scope") {
		t.Errorf("a process of another group gets %v", err)
	}
}
