# All objects of a scene share one colour, so colour cannot tell them apart.
data: {same_colour: true}
