package proc

import (
	"fmt"
	"os"
	"slices"
)

// ForkMark is a point in the order in which the system creates processes. Its zero value precedes
// them all, and is the only value on a system that does not reveal that order.
type ForkMark struct {
	lastPID int
	// forks counts the processes and threads since the boot.
	forks uint64
}

// Table is one scan of the system's processes.
type Table struct {
	// began precedes every process that the scan missed for being new.
	began    ForkMark
	ByPID    map[int]Info
	children map[int][]Info
}

// scan may leave out the processes that precede since.
func scan(since ForkMark) (*Table, error) {
	began := MarkForks()
	all, err := listBetween(since, began)
	if err != nil {
		return nil, fmt.Errorf("list processes: %w", err)
	}
	table := &Table{began: began, ByPID: make(map[int]Info, len(all)), children: map[int][]Info{}}
	for _, p := range all {
		table.ByPID[p.PID] = p
		table.children[p.Parent] = append(table.children[p.Parent], p)
	}
	return table, nil
}

// Has reports whether the table holds that very process.
func (t *Table) Has(id Identity) bool {
	p, ok := t.ByPID[id.PID]
	return ok && p.Identity == id
}

// walk visits p and its descendants, but for those in seen, and adds them to it.
func (t *Table) walk(p Info, seen map[int]bool, visit func(Info)) {
	if seen[p.PID] {
		return
	}
	seen[p.PID] = true
	if !p.Zombie {
		visit(p)
	}
	for _, child := range t.children[p.PID] {
		t.walk(child, seen, visit)
	}
}

// Subtrees returns the live processes that match or descend from a match. It
// leaves out the caller, and whatever is spared or descends from that.
func (t *Table) Subtrees(match, spared func(Info) bool) []Info {
	seen := map[int]bool{os.Getpid(): true}
	for _, p := range t.ByPID {
		if spared != nil && spared(p) {
			t.walk(p, seen, func(Info) {})
		}
	}
	var found []Info
	for _, p := range t.ByPID {
		if !seen[p.PID] && match(p) {
			t.walk(p, seen, func(p Info) { found = append(found, p) })
		}
	}
	return found
}

// Tree identifies the processes of a running container.
type Tree struct {
	// PID is that of the main process.
	PID int
	// Marker is a NAME=value that only this container's processes have in their environment.
	Marker string
}

// TreePIDs returns the live PIDs of each tree, sorted, from one scan of the process table: the main
// process, its session, the processes with its marker, and all their descendants. No PID counts
// twice, and a tree whose main process has ended has none.
func TreePIDs(tasks []Tree) ([][]int, error) {
	table, err := scan(ForkMark{})
	if err != nil {
		return nil, err
	}
	pids := make([][]int, len(tasks))
	seen := map[int]bool{os.Getpid(): true}
	claim := func(task int, p Info) {
		table.walk(p, seen, func(p Info) { pids[task] = append(pids[task], p.PID) })
	}
	bySession, byMarker, earliest := map[int]int{}, map[string]int{}, ^uint64(0)
	for i, task := range tasks {
		if main, ok := table.ByPID[task.PID]; ok && task.PID > 0 {
			claim(i, main)
			bySession[task.PID], byMarker[task.Marker], earliest = i, i, min(earliest, main.Start)
		}
	}
	delete(byMarker, "")
	for _, p := range table.ByPID {
		if seen[p.PID] || p.Start < earliest {
			continue
		}
		if task, ok := bySession[p.Session]; ok {
			claim(task, p)
			continue
		}
		for _, variable := range environment(p.PID) {
			if task, ok := byMarker[variable]; ok {
				claim(task, p)
			}
		}
	}
	for _, task := range pids {
		slices.Sort(task)
	}
	return pids, nil
}
