//go:build linux

package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// place says which groups a HostTree is below.
type place struct {
	Bases []base `json:"bases"`
	// NoCPU is set where the cpu controller is not delegated, as systemd before 252 keeps it from users.
	NoCPU bool `json:"noCPU,omitempty"`
}

// base is the group that holds the tree in one hierarchy.
type base struct {
	// Hierarchy is a folder of the mount point, and empty on v2.
	Hierarchy string `json:"hierarchy,omitempty"`
	Group     string `json:"group"`
}

// membership is the text of /proc/<pid>/cgroup.
type membership string

func membershipOf(pid int) (membership, error) {
	text, err := readText(fmt.Sprintf("/proc/%d/cgroup", pid))
	return membership(text), err
}

func (m membership) groupIn(hierarchy string) string {
	name := hierarchy
	switch hierarchy {
	case "systemd":
		name = "name=systemd"
	case "unified":
		name = ""
	}
	for line := range strings.Lines(string(m)) {
		if fields := strings.SplitN(strings.TrimSpace(line), ":", 3); len(fields) == 3 && slices.Contains(strings.Split(fields[1], ","), name) {
			return fields[2]
		}
	}
	return "/"
}

func isWritable(dir string) bool {
	return unix.Access(dir, unix.W_OK) == nil && unix.Access(filepath.Join(dir, "cgroup.procs"), unix.W_OK) == nil
}

// placeChooser chooses the place for an agent's tree.
type placeChooser struct {
	fs       cgroupfs
	agent    membership
	writable func(dir string) bool
}

// ancestry lists the agent's group and those above it, from the root down.
func (p placeChooser) ancestry(hierarchy string) []string {
	groups := []string{"/"}
	own := p.agent.groupIn(hierarchy)
	// In a container, the mount may start at the agent's group.
	if strings.Contains(own, "/..") || !exists(p.fs.dir(hierarchy, own)) {
		return groups
	}
	for name := range strings.FieldsFuncSeq(own, func(r rune) bool { return r == '/' }) {
		groups = append(groups, path.Join(groups[len(groups)-1], name))
	}
	return groups
}

func (p placeChooser) choose() (place, error) {
	if p.fs.unified {
		return p.chooseUnified()
	}
	var chosen place
	for _, controller := range p.fs.controllers() {
		groups := p.ancestry(controller)
		own := groups[len(groups)-1]
		switch outside := outsideUnits(groups); {
		case p.writable(p.fs.dir(controller, outside)):
			chosen.Bases = append(chosen.Bases, base{controller, outside})
		case p.writable(p.fs.dir(controller, own)):
			chosen.Bases = append(chosen.Bases, base{controller, own})
		default:
			return place{}, notWritable(p.fs.dir(controller, own))
		}
	}
	// systemd would move back a process that it still counts as the unit's.
	for _, tracker := range []string{"systemd", "unified"} {
		groups := p.ancestry(tracker)
		if outside := outsideUnits(groups); outside != groups[len(groups)-1] && p.writable(p.fs.dir(tracker, outside)) {
			chosen.Bases = append(chosen.Bases, base{tracker, outside})
		}
	}
	return chosen, nil
}

// outsideUnits is the lowest group that systemd does not manage. On v1 a tree can lie
// there, and so stay within whatever else bounds the agent.
func outsideUnits(ancestry []string) string {
	isUnit := func(group string) bool {
		return slices.Contains([]string{".slice", ".service", ".scope"}, path.Ext(group))
	}
	if first := slices.IndexFunc(ancestry, isUnit); first > 0 {
		return ancestry[first-1]
	}
	return ancestry[len(ancestry)-1]
}

// chooseUnified takes the highest group that the agent may write to. For a user's
// unit that is the user's manager, so the tree outlasts the agent's and the keeper's units.
func (p placeChooser) chooseUnified() (place, error) {
	groups := p.ancestry("")
	own := groups[len(groups)-1]
	highest := slices.IndexFunc(groups, func(group string) bool { return p.writable(p.fs.dir("", group)) })
	if highest < 0 {
		return place{}, notWritable(p.fs.dir("", own))
	}
	fs := p.fs
	fs.place.Bases = []base{{Group: groups[highest]}}
	fs.place.NoCPU = !fs.hasController("/", "cpu")
	// A group that enables controllers for its children can hold no process. Only the host's root, which has no type, is exempt.
	if groups[highest] != own || !exists(fs.file("/", "cgroup.type")) {
		return fs.place, nil
	}
	if path.Ext(own) == ".service" {
		return place{}, fmt.Errorf("with pods in its cgroup, systemd could not restart %s: "+
			"delegate a slice as deploy/systemd/unprivileged.conf does", path.Base(own))
	}
	if err := fs.check(); err != nil {
		return place{}, err
	}
	return fs.place, moveProcessesToLeaf(fs.dir("", "/"))
}

func notWritable(dir string) error {
	return fmt.Errorf("the agent cannot write to the cgroup %s: run it as root on the host, or in a cgroup that is delegated to it", dir)
}

// moveProcessesToLeaf moves a group's processes to a group below it. Those that they fork meanwhile take another round.
func moveProcessesToLeaf(dir string) error {
	const rounds = 10
	leaf := filepath.Join(dir, "init")
	if err := os.Mkdir(leaf, 0o755); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	for range rounds {
		pids, err := processes(dir)
		if err != nil || len(pids) == 0 {
			return err
		}
		for _, pid := range pids {
			if err := writeText(filepath.Join(leaf, "cgroup.procs"), pid); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
	}
	return nil // Enabling the controllers will report that it is still busy.
}
