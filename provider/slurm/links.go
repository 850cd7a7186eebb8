package slurm

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const sendTimeout = time.Minute

// listen takes the last agent's port if it may choose, so that jobs need not wait to see the new address.
func (p *slurmProvider) listen() (err error) {
	address := string(p.settings.LinkAddress)
	if address == "" {
		address = ":0"
		if last, _ := p.dir.ReadAgent(); len(last) > 0 {
			_, port, _ := net.SplitHostPort(last[0])
			if p.listener, err = link.Listen(":"+port, p.host.Log); err == nil {
				return nil
			}
		}
	}
	if p.listener, err = link.Listen(address, p.host.Log); err != nil {
		return fmt.Errorf("listen for jobs on VKUBELET_SLURM_LINK_ADDRESS: %w", err)
	}
	return nil
}

// publishAddresses tells the jobs where this agent listens, unless the folder says so already.
func (p *slurmProvider) publishAddresses() error {
	var addresses []string
	for _, host := range p.settings.advertisedHosts() {
		address := net.JoinHostPort(host, strconv.Itoa(p.listener.Port()))
		if !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	if published, _ := p.dir.ReadAgent(); slices.Equal(published, addresses) {
		return nil
	}
	return p.dir.WriteAgent(addresses)
}

// advertisedHosts lists all of this host's addresses, as only a job can find out which network it shares.
func (s *Settings) advertisedHosts() []string {
	if s.AdvertiseAddress != "" {
		return []string{s.AdvertiseAddress}
	}
	bound, _, _ := net.SplitHostPort(string(s.LinkAddress))
	if ip, err := netip.ParseAddr(bound); bound != "" && (err != nil || !ip.IsUnspecified()) {
		return []string{bound}
	}
	var hosts []string
	if name, err := os.Hostname(); err == nil {
		hosts = append(hosts, name)
	}
	own, _ := net.InterfaceAddrs()
	for _, address := range own {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			hosts = append(hosts, network.IP.String())
		}
	}
	return hosts
}

func (p *slurmProvider) sendManifest(j *podJob) work {
	to, manifest := j.link, j.contents.manifest
	return func() (func(), error) {
		ctx, cancel := context.WithTimeout(p.life, sendTimeout)
		defer cancel()
		if err := to.Send(ctx, manifest); err != nil {
			// The job connects again, and gets the Manifest then.
			to.Close()
			return func() { p.dropLink(j, to) }, nil // A lost link is no failure to back off from.
		}
		return func() {
			if j.link == to {
				j.sent = manifest.Revision
			}
		}, nil
	}
}

func (p *slurmProvider) dropLink(j *podJob, lost *link.Job) {
	if j.link == lost {
		j.link = nil
		j.facts.link = linkFacts{lostAt: time.Now()}
	}
}

// linkedJobs is the provider as the link's listener sees it.
type linkedJobs struct{ p *slurmProvider }

func (l linkedJobs) Key(uid types.UID) []byte {
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	if j := l.p.jobs[uid]; j != nil && j.contents.manifest != nil {
		return j.contents.manifest.Key
	}
	return nil
}

func (l linkedJobs) Connected(connected *link.Job) {
	p := l.p
	p.mu.Lock()
	defer p.mu.Unlock()
	j := p.jobs[connected.UID()]
	if j == nil {
		go connected.Close()
		return
	}
	j.link = connected
	j.sent = 0
	j.facts.link.up = true
	j.contents.verifyDue = true
	p.step(j)
	go func() {
		<-connected.Done()
		p.mu.Lock()
		defer p.mu.Unlock()
		if !p.closing {
			p.dropLink(j, connected)
			p.step(j)
		}
	}()
}

func (l linkedJobs) Reported(uid types.UID, report *spool.Report) {
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	if j := l.p.jobs[uid]; j != nil {
		j.facts.noteReport(report, time.Now())
		j.facts.reportedByLink = true
		l.p.step(j)
	}
}

// Refresh returns a Manifest whose inputs were resolved after the call began, as a container
// is about to start. It returns the last one if the pod has no inputs to ask.
func (l linkedJobs) Refresh(ctx context.Context, uid types.UID) (*spool.Manifest, error) {
	p := l.p
	p.mu.Lock()
	defer p.mu.Unlock()
	j := p.jobs[uid]
	if j == nil || j.contents.manifest == nil {
		return nil, provider.ErrNotFound
	}
	c := &j.contents
	c.asked++
	asked := c.asked
	p.step(j)
	for c.inputs != nil && c.composedFor < asked && j.preparing.Err() == nil && !j.facts.final() {
		if j.stepped == nil {
			j.stepped = make(chan struct{})
		}
		stepped := j.stepped
		p.mu.Unlock()
		select {
		case <-stepped:
		case <-ctx.Done():
		}
		p.mu.Lock()
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	return c.manifest, nil
}
