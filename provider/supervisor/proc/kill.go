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

// find also offers pick the processes that were forked while it looked: one that
// forks and exits during a scan would otherwise hide its child.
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
