// Package evict ends pods when the node runs short of memory or disk, and when a pod
// stores more than its limits allow. It follows the kubelet's hard eviction thresholds.
package evict

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider/setting"
)

// Thresholds say how much must stay free. Zero turns a threshold off.
type Thresholds struct {
	// MemoryBytes applies to the host, and to what the pods together may use.
	MemoryBytes setting.Bytes `env:"VKUBELET_EVICTION_MEMORY" envDefault:"100Mi" min:"0" doc:"With less memory available, the Node has MemoryPressure and pods are evicted; 0 turns this off."`
	// A percentage in DiskFree applies to the disk's space, and half of it to the inodes.
	DiskFree   DiskShare     `env:"VKUBELET_EVICTION_DISK" envDefault:"10%" allowed:"a whole percentage below 100%, or a size such as 2Gi" doc:"With less free on the state directory's disk, the Node has DiskPressure; unused images and ended containers' logs are removed, and then pods are evicted. Image pulls stay above it. 0 turns this off."`
	Transition time.Duration `env:"VKUBELET_EVICTION_TRANSITION" envDefault:"5m" min:"0" doc:"How long a pressure condition stays after the shortage has ended."`
}

// Reserved is what the thresholds take from the node's allocatable resources.
func (t Thresholds) Reserved(capacity v1.ResourceList) v1.ResourceList {
	reserved := v1.ResourceList{}
	for name, bytes := range map[v1.ResourceName]int64{
		v1.ResourceMemory:           int64(t.MemoryBytes),
		v1.ResourceEphemeralStorage: t.Disk(capacity.StorageEphemeral().Value()),
	} {
		if bytes > 0 {
			reserved[name] = *resource.NewQuantity(bytes, resource.BinarySI)
		}
	}
	return reserved
}

// Disk is the space that must stay free on a disk of this capacity.
func (t Thresholds) Disk(capacity int64) int64 {
	if t.DiskFree.Size > 0 {
		return int64(t.DiskFree.Size)
	}
	return percent(capacity, t.DiskFree.Percent)
}

// Inodes is how many must stay free on a disk that has this many.
func (t Thresholds) Inodes(capacity int64) int64 { return percent(capacity, t.DiskFree.Percent) / 2 }

// percent does not overflow on the vast capacities that some file systems claim.
func percent(total int64, parts int) int64 {
	return total/100*int64(parts) + total%100*int64(parts)/100
}

// DiskShare is part of a disk: a size, or a percentage of the whole.
type DiskShare struct {
	Size    setting.Bytes
	Percent int
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *DiskShare) UnmarshalText(text []byte) (err error) {
	number, relative := strings.CutSuffix(string(text), "%")
	if !relative {
		if plain, err := strconv.ParseFloat(number, 64); err == nil && plain > 0 && plain < 100 {
			return errors.New("it needs a unit, as in " + number + "% or " + number + "Gi")
		}
		return s.Size.UnmarshalText(text)
	}
	if number = strings.TrimSpace(number); !regexp.MustCompile(`^\d{1,2}$`).MatchString(number) {
		return errors.New("not a whole percentage below 100")
	}
	s.Percent, err = strconv.Atoi(number)
	return err
}

func (s DiskShare) String() string {
	if s.Percent != 0 {
		return strconv.Itoa(s.Percent) + "%"
	}
	return s.Size.String()
}
