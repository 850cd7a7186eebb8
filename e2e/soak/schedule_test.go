package soak

import (
	"math/rand/v2"
	"slices"
	"time"
)

type kind int

const (
	killAgent kind = iota
	killKeeper
	restartAPIServer
	cutLink
	stallLink
	stallRegistry
	fillDisk
	kinds
)

func (k kind) String() string {
	return [kinds]string{
		"agent kills", "keeper kills", "API server restarts", "cut connections", "stalled connections", "registry stalls", "full disks",
	}[k]
}

type fault struct {
	kind kind
	// after is the pause since the previous fault began.
	after, lasts time.Duration
	// A full disk lacks either inodes or blocks, but for a few that are spare.
	inodes bool
	spare  uint64
}

// round is a run of faults, after which the node is emptied and checked.
type round struct {
	number int
	name   string
	seed   uint64
	faults []fault
}

const (
	faultsPerRound = 50
	// fewestFaults gives each of three rounds room for every kind that it has.
	fewestFaults = 15
)

// schedule spares both processes in the first round, so that their leaks add up. Other
// rounds spare the keeper and the disk, so that nothing excuses a lost line or exit code.
func schedule(seed uint64, faults int, registry, disk bool) []round {
	random := rand.New(rand.NewPCG(seed, 1))
	rounds := make([]round, max(3, faults/faultsPerRound))
	for i := range rounds {
		r := round{number: i + 1, seed: random.Uint64()}
		// The round has the faults in once, and is filled up from deck.
		var once, deck []kind
		switch {
		case i == 0:
			// Each cut doubles the back-off of the agent's watches, and many would leave it idle.
			r.name, once, deck = "sparing the agent and the keeper", []kind{cutLink}, []kind{stallLink, stallRegistry, fillDisk}
		case i%3 == 1:
			r.name, deck = "sparing the keeper and the disk", []kind{killAgent, killAgent, killAgent, cutLink, stallLink, stallRegistry}
		default:
			r.name, deck = "sparing nothing", []kind{
				killAgent, killKeeper, fillDisk, killKeeper, killAgent, cutLink, killAgent, stallLink, killKeeper, stallRegistry,
			}
		}
		deck = slices.DeleteFunc(deck, func(k kind) bool { return k == stallRegistry && !registry || k == fillDisk && !disk })

		count := (faults + i) / len(rounds)
		// These are slow, and so rare.
		if i%4 == 1 || i == 0 && count >= faultsPerRound {
			once = append(once, restartAPIServer)
		}
		dealt := slices.Concat(once, slices.Repeat(deck, count))[:count]
		random.Shuffle(count, func(a, b int) { dealt[a], dealt[b] = dealt[b], dealt[a] })
		for _, k := range dealt {
			// Most are brief, or the node would get little done between them.
			f := fault{kind: k, after: upTo(random, 1200*time.Millisecond), lasts: upTo(random, 1+upTo(random, 1500*time.Millisecond))}
			if k == killAgent {
				f.lasts /= 2
			}
			f.inodes, f.spare = random.IntN(2) == 0, random.Uint64N(2)*random.Uint64N(24)
			r.faults = append(r.faults, f)
		}
		rounds[i] = r
	}
	return rounds
}

func upTo(random *rand.Rand, limit time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(limit)))
}
