class C:
    ready=None
    def describe_in(self,r): pass
def calibrate(*a): return C()
