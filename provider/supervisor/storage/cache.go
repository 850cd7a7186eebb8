package storage

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/shirou/gopsutil/v4/disk"
	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

const (
	// freshFor is how long a reading is served before it is taken again. The kubelet's last one to two minutes.
	freshFor = 30 * time.Second
	// readTimeout is the most that a caller waits for readings.
	readTimeout = time.Second
	// quickTimeout is how long a measurement holds up those after it. A longer walk counts as large.
	quickTimeout = 100 * time.Millisecond
	// A large walk is followed by a rest of restFactor times its length, so they take a tenth of a core at most.
	restFactor = 9
	// largeTimeout ends a walk that a pod could keep going for ever.
	largeTimeout = 5 * time.Minute
	// keepFor is how long a reading is served if no other can be taken, and kept if nobody asks for it.
	keepFor = 15 * time.Minute
)

// Target is something to measure.
type Target struct {
	Path string
	// FileSystem asks for the file system that holds Path, and not for the files at Path.
	FileSystem bool
}

// Files is the Target of what Measure would find at a path.
func Files(path string) Target { return Target{Path: path} }

// FileSystem is the Target of the file system that holds a path.
func FileSystem(path string) Target { return Target{Path: path, FileSystem: true} }

// Cache takes the disk figures that monitoring asks for, which may be slow to come or never do.
// It measures only when asked, and a hung file system costs it one thread for each Target.
// Its zero value is ready.
type Cache struct {
	mu      sync.Mutex
	entries map[Target]*entry
	// largeWalks is locked for each large walk and the rest after it.
	largeWalks sync.Mutex
}

type entry struct {
	// reading is nil until there is one. What it points to never changes.
	reading *stats.FsStats
	// due is when to measure again, and asked when a caller last wanted it.
	due, asked time.Time
	// settled is nil unless a measurement is under way. It is closed once that is not worth waiting for.
	settled chan struct{}
}

// Read returns within about a second. It gives an older reading for a target that is
// slow, or else none; the measurement goes on, and a later call has its result.
func (c *Cache) Read(ctx context.Context, targets []Target) Readings {
	waiting, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	for _, settled := range c.request(context.WithoutCancel(ctx), targets) {
		select {
		case <-settled:
		case <-waiting.Done():
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	readings := make(Readings, len(targets))
	for _, target := range targets {
		if e := c.entries[target]; e != nil && e.reading != nil && time.Since(e.reading.Time.Time) < keepFor {
			readings[target] = e.reading
		}
	}
	return readings
}

// request starts the measurements that are due, and returns what there is to wait for.
func (c *Cache) request(ctx context.Context, targets []Target) (pending []chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil {
		c.entries = map[Target]*entry{}
	}
	now := time.Now()
	maps.DeleteFunc(c.entries, func(_ Target, e *entry) bool { return e.settled == nil && now.Sub(e.asked) > keepFor })
	due := map[Target]chan struct{}{}
	for _, target := range targets {
		e := c.entries[target]
		if e == nil {
			e = &entry{}
			c.entries[target] = e
		}
		e.asked = now
		if e.settled == nil && !now.Before(e.due) {
			e.settled = make(chan struct{})
			due[target] = e.settled
		}
		if e.settled != nil {
			pending = append(pending, e.settled)
		}
	}
	if len(due) > 0 {
		go c.measureInTurn(ctx, due)
	}
	return pending
}

// measureInTurn leaves behind a measurement that is slow, and goes on to the next.
func (c *Cache) measureInTurn(ctx context.Context, due map[Target]chan struct{}) {
	for target, settled := range due {
		quick, done := context.WithTimeout(ctx, quickTimeout)
		go func() {
			defer done()
			reading := c.measure(ctx, quick, target)
			c.mu.Lock()
			defer c.mu.Unlock()
			e := c.entries[target]
			e.reading, e.due, e.settled = reading, time.Now().Add(freshFor), nil
		}()
		<-quick.Done()
		close(settled)
	}
}

// measure returns nil if it fails. A walk that outlasts quick begins again as a large one.
func (c *Cache) measure(ctx, quick context.Context, target Target) *stats.FsStats {
	if target.FileSystem {
		return measureFileSystem(ctx, target.Path)
	}
	// A privileged pod can mount anything over its volume, and that is not on our disk.
	if file, err := statAt(unix.AT_FDCWD, target.Path); err == nil && file.mountRoot {
		return Footprint{}.stats()
	}
	if total := Measure(quick, target.Path); quick.Err() == nil {
		return total.stats()
	}
	c.largeWalks.Lock()
	began := time.Now()
	defer func() { time.AfterFunc(restFactor*time.Since(began), c.largeWalks.Unlock) }()
	ctx, cancel := context.WithTimeout(ctx, largeTimeout)
	defer cancel()
	if total := Measure(ctx, target.Path); ctx.Err() == nil {
		return total.stats()
	}
	return nil
}

func measureFileSystem(ctx context.Context, path string) *stats.FsStats {
	usage, err := disk.UsageWithContext(ctx, path)
	if err != nil {
		return nil
	}
	return &stats.FsStats{
		Time: metav1.Now(), CapacityBytes: &usage.Total, AvailableBytes: &usage.Free, UsedBytes: &usage.Used,
		Inodes: &usage.InodesTotal, InodesFree: &usage.InodesFree, InodesUsed: &usage.InodesUsed,
	}
}

func (f Footprint) stats() *stats.FsStats {
	return &stats.FsStats{Time: metav1.Now(), UsedBytes: new(uint64(f.Bytes)), InodesUsed: new(uint64(f.Inodes))}
}

// Measure is the function of that name, for a caller that needs fresh figures. It
// keeps them for Read, which is then spared its own walk. c may be nil.
func (c *Cache) Measure(ctx context.Context, dirs ...string) (total Footprint) {
	if c == nil {
		return Measure(ctx, dirs...)
	}
	for _, dir := range dirs {
		found := Measure(ctx, dir)
		total.Bytes += found.Bytes
		total.Inodes += found.Inodes
		c.mu.Lock()
		if e := c.entries[Files(dir)]; e != nil && ctx.Err() == nil {
			e.reading, e.due = found.stats(), time.Now().Add(freshFor)
		}
		c.mu.Unlock()
	}
	return total
}

// Readings are shared, and must not be modified. Those of files have only what is used.
type Readings map[Target]*stats.FsStats

// Sum adds up the files at the paths, Within a file system. It is nil if any of
// them has no reading, and as old as the oldest.
func (r Readings) Sum(fileSystem *stats.FsStats, paths ...string) *stats.FsStats {
	sum := Footprint{}.stats()
	for _, path := range paths {
		part := r[Files(path)]
		if part == nil {
			return nil
		}
		*sum.UsedBytes += *part.UsedBytes
		*sum.InodesUsed += *part.InodesUsed
		if part.Time.Before(&sum.Time) {
			sum.Time = part.Time
		}
	}
	return Within(fileSystem, sum)
}

// Within adds to what some files use the size and the free space of their file system. Either may be nil.
func Within(fileSystem, used *stats.FsStats) *stats.FsStats {
	if fileSystem == nil || used == nil {
		return used
	}
	both := *fileSystem
	both.Time, both.UsedBytes, both.InodesUsed = used.Time, used.UsedBytes, used.InodesUsed
	return &both
}
