package tunnel

import (
	"math"
	"testing"
)

func TestWindowsGrowWithinTheBudget(t *testing.T) {
	const growth = 128
	budget := NewBudget(100)
	first, _ := budget.newShare()
	second, _ := budget.newShare()
	if first.ReserveMemory(80, growth) != nil || second.ReserveMemory(80, growth) == nil {
		t.Fatal("exactly one of two windows must grow")
	}
	if err := second.ReserveMemory(1000, math.MaxUint8); err != nil {
		t.Fatalf("a first window was refused: %v", err)
	}
	first.Done()
	first.Done()
	if first.ReserveMemory(1, growth) == nil || second.ReserveMemory(100, growth) != nil || second.ReserveMemory(1, growth) == nil {
		t.Fatal("a stream that has ended must give back what it took, once, and take no more")
	}
}
