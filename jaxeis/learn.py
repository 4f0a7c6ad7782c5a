def learn(*a): raise NotImplementedError
