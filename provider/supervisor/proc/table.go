package proc

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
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

// Has reports whether the table holds that process, and not just its PID.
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
			bySession[task.PID], byMarker[task.Marker] = i, i
			earliest = min(earliest, main.Start)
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

// KillTimeout bounds the wait for killed processes to go.
const KillTimeout = 5 * time.Second

// Killer kills sets of processes that may still be forking. Its zero value is ready to use.
type Killer struct {
	// Since lets the Killer skip the processes that precede it, which makes its scans cheaper.
	Since ForkMark

	mu sync.Mutex
	// table is shared by the callers that waited for the same scan.
	table     *Table
	scannedAt time.Time

	// stuck holds the identity of each process that SIGKILL did not end, so that
	// it delays one caller only.
	stuck sync.Map
}

// scan returns a table whose scan began after the call did.
func (k *Killer) scan() (*Table, error) {
	asked := time.Now()
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.scannedAt.After(asked) {
		return k.table, nil
	}
	began := time.Now()
	table, err := scan(k.Since)
	if err == nil {
		k.table, k.scannedAt = table, began
	}
	return table, err
}

// maxCatchUps bounds a search on a host that never stops forking.
const maxCatchUps = 20

// find returns what pick chooses. If that is nothing, it also tries the processes that were forked
// during the scan, because one that forks and exits meanwhile would otherwise hide its child.
func (k *Killer) find(pick func(*Table) []Info) ([]Info, error) {
	table, err := k.scan()
	for catchUps := 0; err == nil; catchUps++ {
		victims := slices.DeleteFunc(pick(table), func(p Info) bool {
			_, stuck := k.stuck.Load(p.Identity)
			return stuck
		})
		if len(victims) > 0 || catchUps == maxCatchUps || MarkForks().lastPID == table.began.lastPID {
			return victims, nil
		}
		table, err = scan(table.began)
	}
	return nil, err
}

// KillAll kills what pick chooses from the process table, until it chooses none.
func (k *Killer) KillAll(pick func(*Table) []Info) error {
	var refused error
	deadline := time.Now().Add(KillTimeout)
	backoff := wait.Backoff{Duration: time.Millisecond, Factor: 2, Cap: 50 * time.Millisecond, Steps: math.MaxInt}
	for {
		victims, err := k.find(pick)
		if err != nil {
			return err
		}
		if len(victims) == 0 {
			return refused
		}
		late := time.Now().After(deadline)
		for _, p := range victims {
			if err := syscall.Kill(p.PID, syscall.SIGKILL); errors.Is(err, syscall.EPERM) {
				refused = fmt.Errorf("kill process %d: %w", p.PID, err)
				k.stuck.Store(p.Identity, true)
			} else if late {
				k.stuck.Store(p.Identity, true)
			}
		}
		if late {
			return fmt.Errorf("%d processes are left after %s of SIGKILL, among them %d", len(victims), KillTimeout, victims[0].PID)
		}
		time.Sleep(backoff.Step())
	}
}

// KillUser ends every process whose real user ID is uid. It refuses root and the
// caller's own user.
func KillUser(uid uint32) error {
	if uid == 0 || uid == uint32(os.Getuid()) || uid == uint32(os.Geteuid()) {
		return fmt.Errorf("refusing to kill every process of user %d, which is root or the agent's own", uid)
	}
	return new(Killer).KillAll(func(table *Table) []Info {
		var owned []Info
		for _, p := range table.ByPID {
			if owner, err := realUID(p.PID); err == nil && owner == uid && !p.Zombie {
				owned = append(owned, p)
			}
		}
		return owned
	})
}
