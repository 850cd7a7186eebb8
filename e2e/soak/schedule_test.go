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
	restartKeeper
	cutPower
	bootOffline
	restartAPIServer
	cutLink
	stallLink
	stallRegistry
	fillDisk
	stopAgent
	stopKeeper
	stopContainer
	stopRuntime
	floodLog
	hangProbe
	stormConfigMap
	kinds
)

func (k kind) String() string {
	return [kinds]string{
		"agent kills", "keeper kills", "keeper restarts", "power cuts", "offline boots", "API server restarts",
		"cut connections", "stalled connections", "registry stalls", "full disks",
		"stopped agents", "stopped keepers", "stopped containers", "stopped runtimes",
		"log floods", "hung probes", "ConfigMap storms",
	}[k]
}

func (k kind) needsContainers() bool { return k == stallRegistry || k == stopRuntime }
func (k kind) needsOwnMachine() bool { return k == fillDisk || k == cutPower || k == bootOffline }

type fault struct {
	kind kind
	// after is the pause since the previous fault began.
	after, lasts time.Duration
	// midExec has the fault wait for an exec to be in flight, and so for the nodes to work again.
	midExec bool
	// A full disk lacks either inodes or blocks, but for a few that are spare.
	inodes bool
	spare  uint64
	// meanwhile holds the faults that come while the node runs offline.
	meanwhile []fault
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
	fewestFaults = 24
	// hungFor is long enough for the agent to call the keeper hung.
	hungFor = 20 * time.Second
)

// schedule spares both processes in the first round, so that their leaks add up. Other
// rounds have no crash of the keeper and no full disk, so that nothing excuses a lost exit code.
func schedule(seed uint64, faults int, containers, ownMachine bool) []round {
	random := rand.New(rand.NewPCG(seed, 1))
	rounds := make([]round, max(3, faults/faultsPerRound))
	for i := range rounds {
		r := round{number: i + 1, seed: random.Uint64()}
		// The round has the faults in once, and is filled up from deck.
		var once, deck []kind
		switch {
		case i == 0:
			// Each cut doubles the back-off of the agent's watches, and many would leave it idle.
			r.name, once, deck = "killing neither the agent nor the keeper", []kind{cutLink}, []kind{
				stallLink, stallRegistry, fillDisk, stopAgent, stopKeeper, floodLog, hangProbe, stopRuntime, stopContainer, stormConfigMap,
			}
		case i%3 == 1:
			r.name, deck = "excusing no unknown exit", []kind{
				killAgent, restartKeeper, killAgent, stopRuntime, stopContainer, stormConfigMap, killAgent,
				cutLink, hangProbe, restartKeeper, stallLink, stopAgent, killAgent, stopKeeper, stallRegistry, floodLog,
			}
		default:
			r.name, deck = "sparing nothing", []kind{
				killAgent, killKeeper, fillDisk, cutPower, killKeeper, hangProbe, killAgent, restartKeeper,
				cutLink, stopRuntime, killAgent, stallLink, stopKeeper, killKeeper, stallRegistry, stopAgent, floodLog, stopContainer, stormConfigMap,
			}
			// The agent waits 15 seconds for the API server, so a round has only one.
			if ownMachine {
				once = []kind{bootOffline}
			}
		}
		deck = slices.DeleteFunc(deck, func(k kind) bool { return k.needsContainers() && !containers || k.needsOwnMachine() && !ownMachine })

		count := (faults + i) / len(rounds)
		// These are slow, and so rare.
		if i%4 == 1 || i == 0 && count >= faultsPerRound {
			once = append(once, restartAPIServer)
		}
		dealt := slices.Concat(once, slices.Repeat(deck, count))[:count]
		random.Shuffle(count, func(a, b int) { dealt[a], dealt[b] = dealt[b], dealt[a] })
		var kills int
		for _, k := range dealt {
			// Most are brief, or the node would get little done between them.
			f := fault{kind: k, after: upTo(random, 800*time.Millisecond), lasts: upTo(random, 1+upTo(random, 1500*time.Millisecond))}
			switch {
			case k == killAgent || k == cutPower:
				f.lasts, f.midExec = f.lasts/2, kills%3 == 0
				kills++
			case k == bootOffline:
				f.meanwhile = whileOffline(random)
			case k == hangProbe:
				f.lasts += 2 * time.Second // A period, and the timeout.
			case k == stopKeeper && count >= faultsPerRound && random.IntN(8) == 0:
				f.lasts = hungFor
			}
			f.inodes, f.spare = random.IntN(2) == 0, random.Uint64N(2)*random.Uint64N(24)
			r.faults = append(r.faults, f)
		}
		rounds[i] = r
	}
	return rounds
}

// whileOffline gives a kill of the agent and one other fault, in either order.
func whileOffline(random *rand.Rand) []fault {
	others := []kind{killKeeper, restartKeeper, stopKeeper, stopAgent, stopContainer}
	faults := []fault{{kind: killAgent}, {kind: others[random.IntN(len(others))]}}
	if random.IntN(2) == 0 {
		slices.Reverse(faults)
	}
	for i := range faults {
		faults[i].after = upTo(random, 800*time.Millisecond)
		faults[i].lasts = upTo(random, 800*time.Millisecond)
	}
	return faults
}

func upTo(random *rand.Rand, limit time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(limit)))
}
