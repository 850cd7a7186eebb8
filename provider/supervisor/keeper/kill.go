package keeper

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"
)

// killTimeout bounds the wait for killed processes to go.
const killTimeout = 5 * time.Second

// killer ends sets of processes that may be forking. Its zero value is ready.
type killer struct {
	// since precedes every process that the killer has to find.
	since forkMark

	mu sync.Mutex
	// table is shared by the callers that waited for the same scan.
	table     *processTable
	scannedAt time.Time

	// stuck holds the identity of each process that SIGKILL did not end, so that
	// it delays one caller only.
	stuck sync.Map
}

// scan returns a table whose scan began after the call did.
func (k *killer) scan() (*processTable, error) {
	asked := time.Now()
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.scannedAt.After(asked) {
		return k.table, nil
	}
	began := time.Now()
	table, err := scanProcesses(k.since)
	if err == nil {
		k.table, k.scannedAt = table, began
	}
	return table, err
}

// maxCatchUps keeps a host that never stops forking from prolonging a search for ever.
const maxCatchUps = 20

// find also offers pick the processes that were forked while it looked: one that
// forks and exits during a scan would otherwise hide its child.
func (k *killer) find(pick func(*processTable) []processInfo) ([]processInfo, error) {
	table, err := k.scan()
	for catchUps := 0; err == nil; catchUps++ {
		victims := slices.DeleteFunc(pick(table), func(p processInfo) bool {
			_, stuck := k.stuck.Load(p.identity)
			return stuck
		})
		if len(victims) > 0 || catchUps == maxCatchUps || markForks().lastPID == table.began.lastPID {
			return victims, nil
		}
		table, err = scanProcesses(table.began)
	}
	return nil, err
}

// killAll kills what pick chooses from the process table, until it chooses none.
func (k *killer) killAll(pick func(*processTable) []processInfo) error {
	var refused error
	deadline := time.Now().Add(killTimeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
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
				k.stuck.Store(p.identity, true)
			} else if late {
				k.stuck.Store(p.identity, true)
			}
		}
		if late {
			return fmt.Errorf("%d processes are left after %s of SIGKILL, among them %d", len(victims), killTimeout, victims[0].PID)
		}
		time.Sleep(pause)
	}
}

// KillUser ends every process whose real user ID is uid. It refuses root and the
// caller's own user.
func KillUser(uid uint32) error {
	if uid == 0 || uid == uint32(os.Getuid()) || uid == uint32(os.Geteuid()) {
		return fmt.Errorf("refusing to kill every process of user %d, which is root or the agent's own", uid)
	}
	return new(killer).killAll(func(table *processTable) []processInfo {
		var owned []processInfo
		for _, p := range table.byPID {
			if owner, err := realUID(p.PID); err == nil && owner == uid && !p.zombie {
				owned = append(owned, p)
			}
		}
		return owned
	})
}
