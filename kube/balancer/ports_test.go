package balancer

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func shuffle[T any](random *rand.Rand, all []T) {
	random.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
}

// disturb makes one change, and returns the Service that it changed, if any.
func disturb(random *rand.Rand, c *cluster) *v1.Service {
	ports := func() []int32 {
		return mapped(random.Perm(4)[:1+random.IntN(2)], func(i int) int32 { return int32(80 + i) })
	}
	node := c.nodes[random.IntN(len(c.nodes))]
	if len(c.services) < 2 || len(c.services) < 6 && random.IntN(4) == 0 {
		return c.service(fmt.Sprint("s", c.created), ports()...)
	}
	service := c.services[random.IntN(len(c.services))]
	switch random.IntN(7) {
	case 0:
		c.services = slices.DeleteFunc(c.services, func(s *v1.Service) bool { return s == service })
	case 1:
		service.Spec.LoadBalancerIP = []string{"", "10.0.0.1", "10.0.0.2"}[random.IntN(3)]
	case 2:
		c.pod(local(service), node.Name, "ready")
	case 3:
		c.slices, service = nil, nil
	case 4:
		setReady(node, random.IntN(2) == 0)
		return nil
	default:
		setPorts(service, ports()...)
	}
	return service
}

func TestNoPortIsSharedOrTakenAwayWhateverTheOrder(t *testing.T) {
	for seed := range uint64(50) {
		random, c := rand.New(rand.NewPCG(seed, 0)), &cluster{}
		c.host("a", "10.0.0.1")
		c.host("b", "10.0.0.2")
		for range 25 {
			winners := slices.DeleteFunc(slices.Clone(c.services), func(s *v1.Service) bool { return reason(conditionOf(s).Reason) == portInUse })
			changed := disturb(random, c)
			shuffle(random, c.nodes)
			shuffle(random, c.services)
			c.settle(t)

			state := fmt.Sprintf("seed %d: %q", seed, mapped(c.services, summary))
			for _, service := range winners {
				if service != changed && reason(conditionOf(service).Reason) == portInUse {
					t.Fatalf("%s lost its ports to another; %s", service.Name, state)
				}
			}
			used := map[string]bool{}
			for _, service := range c.services {
				for _, address := range addressesOf(service) {
					for _, p := range service.Spec.Ports {
						at := fmt.Sprint(address, ":", p.Port)
						if used[at] {
							t.Fatalf("two Services have %s; %s", at, state)
						}
						used[at] = true
					}
				}
			}
		}
	}
}

func TestOlderKeepsAPortThatTwoStatusesShow(t *testing.T) {
	c := &cluster{}
	c.host("a", "10.0.0.1")
	older := c.service("older", 80)
	c.settle(t)
	c.service("restored", 80).Status = *older.Status.DeepCopy()
	c.settle(t)
	equal(t, "the Services", []string{"older Published 10.0.0.1", "restored PortInUse (port 80/TCP is in use by Service ns/older)"}, mapped(c.services, summary))
}

// scaledToZero returns a cluster in which "holder" has port 80 and no address, and "older" has port 81 and none.
func scaledToZero(t *testing.T) (c *cluster, older, holder *v1.Service) {
	c = &cluster{}
	c.host("a", "10.0.0.1")
	older, holder = local(c.service("older", 81)), local(c.service("holder", 80))
	c.settle(t)
	return c, older, holder
}

func TestAHolderIsKnownWithoutItsMessage(t *testing.T) {
	c, older, holder := scaledToZero(t)
	holder.Status.Conditions[0].Message = "reworded"
	older.Status.Conditions[0].Message = "; it holds 80/TCP"
	setPorts(older, 80)
	c.settle(t)
	equal(t, "the Services", []string{"older PortInUse (port 80/TCP is in use by Service ns/holder)", "holder NoEndpoints"}, mapped(c.services, summary))
}

func TestAHolderKeepsItsPortAcrossAnUpgradeFromAgentsThatStoredNoDigest(t *testing.T) {
	for _, hasAddress := range []bool{false, true} {
		c, older, holder := scaledToZero(t)
		setPorts(older, 80)
		if hasAddress {
			c.pod(holder, "a", "ready")
		}
		c.settle(t)
		before := holder.DeepCopy()
		holder.Status.Conditions[0].ObservedGeneration = 0
		c.settle(t)
		equal(t, "the holder", before, holder)
		equal(t, "the older Service", portInUse, reason(conditionOf(older).Reason))
	}
}

func TestAgentsOfTwoVersionsAgreeWhileNoNodeIsReady(t *testing.T) {
	c, older, _ := scaledToZero(t)
	setReady(c.nodes[0], false)
	c.settle(t)
	equal(t, "the digest", requestedPorts(older), grantedPorts(older))
	older.Status.Conditions[0].ObservedGeneration = 0
	equal(t, "a write of the digest alone", false, c.step())
}

func TestTheMessageNamesHeldPortsForAgentsThatStoreNoDigest(t *testing.T) {
	c, _, holder := scaledToZero(t)
	setPorts(holder, 80, 443).Spec.LoadBalancerIP = "10.0.0.1"
	c.settle(t)
	_, held, _ := strings.Cut(conditionOf(holder).Message, "; it holds ")
	equal(t, "the end of the message", "80/TCP, 443/TCP at 10.0.0.1", held)
}

// Statuses in clusters hold these numbers, so a change of the digest would demote every holder.
func TestTheDigestOfPortsIsStable(t *testing.T) {
	service := (&cluster{}).service("web", 80, 443)
	service.Spec.LoadBalancerIP = "10.0.0.1"
	equal(t, "the digest", 927145917179589, requestedPorts(service))
}
