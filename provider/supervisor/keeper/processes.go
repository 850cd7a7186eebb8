package keeper

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
)

// identity names a process for a whole boot, which its PID alone does not.
type identity struct {
	PID int `json:"pid"`
	// Start is in the system's own unit, and greater for a later process.
	Start uint64 `json:"start"`
}

// gone is true only on proof. A zombie is not gone.
func (id identity) gone() bool {
	info, err := lookUpProcess(id.PID)
	return errors.Is(err, syscall.ESRCH) || err == nil && info.identity != id
}

func (id identity) running() bool {
	info, _ := lookUpProcess(id.PID)
	return !info.zombie && !id.gone()
}

// awaitsExec is true of a live process that has executed nothing since its fork.
func (id identity) awaitsExec() bool {
	info, err := lookUpProcess(id.PID)
	return err == nil && info.identity == id && info.forkedOnly && !info.zombie
}

// signal does nothing to a process that is gone.
func (id identity) signal(sig syscall.Signal) error {
	info, err := lookUpProcess(id.PID)
	if err == nil && info.identity == id {
		err = syscall.Kill(id.PID, sig)
	}
	if errors.Is(err, syscall.ESRCH) {
		return nil
	}
	return err
}

type processInfo struct {
	identity
	parent, session    int
	zombie, forkedOnly bool
}

func (p processInfo) carries(marker string) bool {
	return marker != "" && !p.zombie && slices.Contains(environment(p.PID), marker)
}

// forkMark is a point in the order in which the system makes processes. Its zero
// value precedes them all, and is the only one where the system does not tell.
type forkMark struct {
	lastPID int
	// forks counts the processes and threads since the boot.
	forks uint64
}

// processTable is one scan of the system's processes.
type processTable struct {
	// began precedes every process that the scan missed for being new.
	began    forkMark
	byPID    map[int]processInfo
	children map[int][]processInfo
}

// scanProcesses may leave out the processes that precede since.
func scanProcesses(since forkMark) (*processTable, error) {
	began := markForks()
	all, err := listProcessesBetween(since, began)
	if err != nil {
		return nil, fmt.Errorf("list processes: %w", err)
	}
	table := &processTable{began: began, byPID: make(map[int]processInfo, len(all)), children: map[int][]processInfo{}}
	for _, p := range all {
		table.byPID[p.PID] = p
		table.children[p.parent] = append(table.children[p.parent], p)
	}
	return table, nil
}

func (t *processTable) has(id identity) bool {
	p, ok := t.byPID[id.PID]
	return ok && p.identity == id
}

// walk visits p and its descendants, but for those in seen, and adds them to it.
func (t *processTable) walk(p processInfo, seen map[int]bool, visit func(processInfo)) {
	if seen[p.PID] {
		return
	}
	seen[p.PID] = true
	if !p.zombie {
		visit(p)
	}
	for _, child := range t.children[p.PID] {
		t.walk(child, seen, visit)
	}
}

// subtrees returns the live processes that match or descend from a match. It
// leaves out the caller, and whatever is spared or descends from that.
func (t *processTable) subtrees(match, spared func(processInfo) bool) []processInfo {
	seen := map[int]bool{os.Getpid(): true}
	for _, p := range t.byPID {
		if spared != nil && spared(p) {
			t.walk(p, seen, func(processInfo) {})
		}
	}
	var found []processInfo
	for _, p := range t.byPID {
		if !seen[p.PID] && match(p) {
			t.walk(p, seen, func(p processInfo) { found = append(found, p) })
		}
	}
	return found
}

// Member identifies the processes of a running task.
type Member struct {
	// PID is that of the main process.
	PID    int
	Marker string
}

// Members returns the live PIDs of each task, sorted, from one scan of the
// process table: the main process, its session, the carriers of its marker, and
// all their descendants. No PID counts twice, and a task that has ended has none.
func Members(tasks []Member) ([][]int, error) {
	table, err := scanProcesses(forkMark{})
	if err != nil {
		return nil, err
	}
	pids := make([][]int, len(tasks))
	seen := map[int]bool{os.Getpid(): true}
	claim := func(task int, p processInfo) {
		table.walk(p, seen, func(p processInfo) { pids[task] = append(pids[task], p.PID) })
	}
	bySession, byMarker, earliest := map[int]int{}, map[string]int{}, ^uint64(0)
	for i, task := range tasks {
		if main, ok := table.byPID[task.PID]; ok && task.PID > 0 {
			claim(i, main)
			bySession[task.PID], byMarker[task.Marker], earliest = i, i, min(earliest, main.Start)
		}
	}
	delete(byMarker, "")
	for _, p := range table.byPID {
		if seen[p.PID] || p.Start < earliest {
			continue
		}
		if task, ok := bySession[p.session]; ok {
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
