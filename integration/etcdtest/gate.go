package etcdtest

import "sync"

// gate lets connections flow, holds them up, or cuts them. The zero value is open.
type gate struct {
	mu     sync.Mutex
	thawed chan struct{} // nil unless frozen
	isCut  bool
	pipes  map[*pipe]bool
}

func (g *gate) freeze() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.thawed == nil {
		g.thawed = make(chan struct{})
	}
}

func (g *gate) cut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.isCut = true
	for p := range g.pipes {
		p.close()
	}
}

func (g *gate) open() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.thawed != nil {
		close(g.thawed)
	}
	g.thawed, g.isCut = nil, false
}

func (g *gate) enter(p *pipe) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.pipes == nil {
		g.pipes = map[*pipe]bool{}
	}
	g.pipes[p] = true
	if g.isCut {
		p.close()
	}
}

func (g *gate) leave(p *pipe) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.pipes, p)
}

// await returns once the gate is not frozen, or p is closed.
func (g *gate) await(p *pipe) {
	g.mu.Lock()
	thawed := g.thawed
	g.mu.Unlock()
	if thawed != nil {
		select {
		case <-thawed:
		case <-p.ctx.Done():
		}
	}
}
