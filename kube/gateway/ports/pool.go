// Package ports hands out the gateway's ports, so that a stale endpoint never leads to another pod or node.
//
// A port that was freed rests for the Quarantine. To keep that promise across a crash, a ledger
// lists each port that is in use, resting or about to be used, and is saved before the use.
// After a start, whatever is in the ledger and is not claimed rests anew.
package ports

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// Quarantine is how long a freed port is given to nobody.
	Quarantine = 10 * time.Minute
	// maxBlock is the most ports that one write reserves ahead.
	maxBlock = 64
)

// ErrExhausted says that a Pool has no port to give for now.
var ErrExhausted = errors.New("no port is free")

// Options configure a Pool.
type Options struct {
	Range Range
	// Save stores the ledger for the next process. Calls do not overlap.
	Save func(ctx context.Context, ledger string) error
	// Avoid, if set, names ports that Take must pass over. It must not call the Pool.
	Avoid func(port int32) bool
}

// Pool is safe for concurrent use. Only Take and Sync wait for Save.
type Pool struct {
	opts Options
	// saving guards reserved and saved. It is taken before mu.
	saving *semaphore.Weighted
	// reserved were free when they entered the saved ledger.
	reserved []int32
	// saved is nil while it is not known what the store holds.
	saved *string

	mu    sync.Mutex
	inUse map[int32]bool
	// resting has the end of each quarantine.
	resting map[int32]time.Time
}

// New returns a Pool whose ports are all free.
func New(opts Options) *Pool {
	return &Pool{opts: opts, saving: semaphore.NewWeighted(1), inUse: map[int32]bool{}, resting: map[int32]time.Time{}}
}

// Restore reads the ledger of the last process, before any Take. It skips what is damaged, and says so.
func (p *Pool) Restore(ledger string) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	until := time.Now().Add(Quarantine)
	for text := range strings.FieldsFuncSeq(ledger, func(r rune) bool { return r == ',' }) {
		var listed Range
		if damage := listed.UnmarshalText([]byte(text)); damage != nil {
			err = fmt.Errorf("the ledger of ports has %q: %w", text, damage)
			continue
		}
		// Those outside the Range count too, as the next process may have another.
		for port := listed.First; port <= listed.Last; port++ {
			if !p.inUse[port] {
				p.resting[port] = until
			}
		}
	}
	return err
}

// Claim gives a port back to its last user, even from quarantine. It reports false if the port is
// in use or out of range. The port may be missing from the ledger until the next Sync.
func (p *Pool) Claim(port int32) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.opts.Range.Contains(port) || p.inUse[port] {
		return false
	}
	p.inUse[port] = true
	delete(p.resting, port)
	return true
}

// Take returns a port that nobody has used for the whole Quarantine, or an error that wraps ErrExhausted or Save's.
func (p *Pool) Take(ctx context.Context) (int32, error) {
	if err := p.saving.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer p.saving.Release(1)
	for {
		if port, found := p.takeReserved(); found {
			return port, nil
		}
		block := p.nextBlock()
		if len(block) == 0 {
			return 0, fmt.Errorf("%w: all of %s are in use, or were within the last %.0f minutes", ErrExhausted, p.opts.Range, Quarantine.Minutes())
		}
		if err := p.save(ctx, block); err != nil {
			return 0, err
		}
		p.reserved = block
	}
}

// Release starts the quarantine of a port that is in use.
func (p *Pool) Release(port int32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.inUse[port] {
		delete(p.inUse, port)
		p.resting[port] = time.Now().Add(Quarantine)
	}
}

// Sync saves the ledger if it lacks a claimed port, or lists one whose quarantine is over.
func (p *Pool) Sync(ctx context.Context) error {
	if err := p.saving.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.saving.Release(1)
	return p.save(ctx, p.reserved)
}

// Free counts the ports that are neither in use nor in quarantine.
func (p *Pool) Free() (count int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.endQuarantines()
	for port := p.opts.Range.First; port <= p.opts.Range.Last; port++ {
		if p.isFree(port) {
			count++
		}
	}
	return count
}

func (p *Pool) takeReserved() (port int32, found bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.reserved) > 0 {
		port, p.reserved = p.reserved[0], p.reserved[1:]
		if p.mayGive(port) {
			p.inUse[port] = true
			return port, true
		}
	}
	return 0, false
}

// nextBlock is a small part of the range, since a restart puts the unused rest of a block in quarantine.
func (p *Pool) nextBlock() (block []int32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.endQuarantines()
	all := p.opts.Range
	size := min(maxBlock, 1+int(all.Last-all.First)/maxBlock)
	for port := all.First; port <= all.Last && len(block) < size; port++ {
		if p.mayGive(port) {
			block = append(block, port)
		}
	}
	return block
}

func (p *Pool) save(ctx context.Context, reserved []int32) error {
	p.mu.Lock()
	p.endQuarantines()
	ledger := formatLedger(slices.Concat(reserved, slices.Collect(maps.Keys(p.inUse)), slices.Collect(maps.Keys(p.resting))))
	p.mu.Unlock()
	if p.saved != nil && *p.saved == ledger {
		return nil
	}
	p.saved = nil // a write that fails may still have been made
	if err := p.opts.Save(ctx, ledger); err != nil {
		return fmt.Errorf("save the ledger of ports: %w", err)
	}
	p.saved = &ledger
	return nil
}

func (p *Pool) endQuarantines() {
	now := time.Now()
	maps.DeleteFunc(p.resting, func(_ int32, until time.Time) bool { return !now.Before(until) })
}

func (p *Pool) isFree(port int32) bool {
	_, resting := p.resting[port]
	return !resting && !p.inUse[port]
}

func (p *Pool) mayGive(port int32) bool {
	return p.isFree(port) && (p.opts.Avoid == nil || !p.opts.Avoid(port))
}
